"""`python -m paddle_tune COMMAND`, the same as `paddle-tune COMMAND`."""

import sys

from paddle_tune.cli import main

if __name__ == "__main__":
    sys.exit(main())
