"""python -m bench.report [RESULTS.json [PAGE.md]]"""

from .speed.report import main

if __name__ == "__main__":
    main()
