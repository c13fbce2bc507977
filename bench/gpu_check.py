"""python -m bench.gpu_check [STAGE ...] [--minutes T] [--out DIR] [--cifar DATA] [--rehearse]"""

from .gpu.check import main

if __name__ == "__main__":
    main()
