"""`python -m paddle_tune.pretune`, the same as `paddle-tune pretune`."""

import sys

from paddle_tune.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretune", *sys.argv[1:]]))
