"""What trained models reach, beside other models."""
