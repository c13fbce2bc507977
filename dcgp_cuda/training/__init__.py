"""The trainer, for any deep GP on tensors. It writes no files."""
