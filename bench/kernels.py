"""python -m bench.kernels > docs/cuda-kernels.md"""

from .gpu.machine_code import main

if __name__ == "__main__":
    main()
