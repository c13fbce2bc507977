"""Speed and memory, beside unfused PyTorch."""
