"""The application for images: from raw pixels and labels to a calibrated model, and its results."""
