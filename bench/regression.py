"""python -m bench.regression METHOD FOLDER | memory | report"""

from .accuracy.regression import main

if __name__ == "__main__":
    main()
