"""Builds and tests a copy of the checkout with the oldest CUDA and Python that it supports.

Compilers differ in what they keep in registers, so the kernels pass check_ptxas.py here too. It
needs no GPU and installs no Paddle. docs/install.md says where to get such an nvcc.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import check_ptxas
from check_install import program
from installing.environment import CheckFailed, Environment, require

CHECKOUT = Path(__file__).resolve().parents[2]
OLDEST_CUDA, OLDEST_PYTHON = "12.6", "3.10"
VERBOSE_PTXAS = "-DPADDLE_TUNE_PTXAS_VERBOSE=ON"


def copy_checkout(tree: Path) -> None:
    """Its files as they are now, without what a build has left there."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=CHECKOUT, text=True).split("\0"):
        if name and (CHECKOUT / name).exists():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, tree / name, follow_symlinks=False)


def compile_only(user: Environment, tree: Path, sources: list[Path]) -> str:
    user.run(
        "cmake", "-S", tree, "-B", "kernels", "-GNinja", "-DPADDLE_TUNE_CUDA=ON", VERBOSE_PTXAS
    )
    # To ninja, SOURCE^ is the first thing that is built from SOURCE.
    targets = [f"{tree / source.resolve().relative_to(CHECKOUT)}^" for source in sources]
    return user.run("ninja", "-C", "kernels", *targets)


def check(args: argparse.Namespace, folder: Path) -> list[str]:
    """What is wrong with the kernels. A failed build or test raises."""
    tree, user = folder / "project", Environment(args.python, folder)
    user.variables |= {"CUDACXX": args.nvcc, "CMAKE_ARGS": VERBOSE_PTXAS}
    for command, wanted in (
        (args.nvcc, f"release {OLDEST_CUDA},"),
        (args.python, f"Python {OLDEST_PYTHON}."),
    ):
        found = user.run(command, "--version")
        require(wanted in found, f"{command} is not {wanted[:-1]}, but:\n{found}")
    copy_checkout(tree)
    user.install("setuptools>=77", "cmake", "ninja", "pybind11")
    if args.only:
        log = compile_only(user, tree, args.only)
        user.variables["PADDLE_TUNE_CUDA"] = "OFF"
        user.install(
            "--no-build-isolation", "--editable", tree, "hypothesis", "ml_dtypes", "pytest"
        )
    else:
        user.variables["PADDLE_TUNE_CUDA"] = "ON"
        log = user.install("--no-build-isolation", "--editable", f"{tree}[test]")
    count, problems = check_ptxas.scan(log.splitlines())
    require(count, "the build reported on no kernel")
    print(f"{count} functions compiled, with {len(problems)} problems", *problems, sep="\n")
    tests = user.run("pytest", "-q", "--tb=short", *(tree / path for path in args.tests))
    print(tests.splitlines()[-1])
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvcc", type=program, required=True, help=f"of CUDA {OLDEST_CUDA}")
    parser.add_argument("--python", type=program, default=f"python{OLDEST_PYTHON}")
    parser.add_argument(
        "--only", nargs="+", type=Path, metavar="CU", help="compile these, and test a CPU build"
    )
    parser.add_argument("--tests", nargs="+", default=["tests"], metavar="PATH", help="only these")
    args, start = parser.parse_args(), time.monotonic()
    for source in args.only or []:
        if not (source.is_file() and source.resolve().is_relative_to(CHECKOUT)):
            parser.error(f"{source} is not a file of the checkout")
    with tempfile.TemporaryDirectory(prefix="paddle_tune-") as name:
        try:
            failed = bool(check(args, Path(name).resolve()))
        except (CheckFailed, OSError, subprocess.CalledProcessError) as error:
            print(error, file=sys.stderr)
            failed = True
    print(f"{'FAILED' if failed else 'ok'} after {time.monotonic() - start:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
