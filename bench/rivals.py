"""python -m bench.rivals DATA [CONTEST ...]"""

from .accuracy.rivals import main

if __name__ == "__main__":
    main()
