"""python -m bench.kernels [CUBIN] [--page PAGE.md]"""

from .gpu.machine_code import main

if __name__ == "__main__":
    main()
