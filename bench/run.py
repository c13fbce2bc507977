"""python -m bench.run [SECTION ...] [--layers L] [--image CxHxW] [--out FILE.json] [--device D]"""

from .speed.run import main

if __name__ == "__main__":
    main()
