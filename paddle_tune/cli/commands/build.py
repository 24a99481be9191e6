"""Rebuild the Paddle ops for the Paddle that is installed now.

Compiles one C++ file; the core library and its kernels stay as they are.
"""

import argparse

from paddle_tune import binding
from paddle_tune.printing import notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="compile even if they are up to date")


def run(args: argparse.Namespace) -> int:
    if args.force or not binding.library_path().exists():
        notice("compiling the Paddle ops")
        binding.build_library()
    print(f"The Paddle ops are built for Paddle {binding.paddle_build()}.")
    return 0
