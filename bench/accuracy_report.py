"""python -m bench.accuracy_report"""

from .accuracy.report import main

if __name__ == "__main__":
    main()
