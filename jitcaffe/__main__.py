import sys

from jitcaffe.cli import main

if __name__ == "__main__":
    sys.exit(main())
