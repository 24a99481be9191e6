"""`python -m paddle_tune.grouped`, the same as `paddle-tune grouped`."""

import sys

from paddle_tune.cli import main

if __name__ == "__main__":
    sys.exit(main(["grouped", *sys.argv[1:]]))
