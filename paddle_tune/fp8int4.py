"""`python -m paddle_tune.fp8int4`, the same as `paddle-tune fp8int4`."""

import sys

from paddle_tune.cli import main

if __name__ == "__main__":
    sys.exit(main(["fp8int4", *sys.argv[1:]]))
