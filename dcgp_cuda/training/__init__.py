"""The trainer, and the files that it writes, for any kind of model."""
