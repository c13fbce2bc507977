"""python -m bench.tasks DATA [NAME ...]"""

from .accuracy.tasks import main

if __name__ == "__main__":
    main()
