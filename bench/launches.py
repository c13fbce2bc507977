"""python -m bench.launches [RECIPE ...] [--json] [--page PAGE.md]"""

from .gpu.tracing import main

if __name__ == "__main__":
    main()
