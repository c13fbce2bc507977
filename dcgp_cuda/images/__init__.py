"""From raw images to a trained classifier and its predictions."""
