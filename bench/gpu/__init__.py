"""The check of a GPU, and what the compiler made of its kernels."""
