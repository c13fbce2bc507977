"""From a table to a fitted regressor and its predictions."""
