"""`python -m dcgp_cuda` is the `dcgp` command."""

from .cli import main

main()
