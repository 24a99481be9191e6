"""Installs paddle_tune in each way that a user can, in new virtual environments, and uses it.

It tries the checkout's last commit, without the GPU kernels unless PADDLE_TUNE_CUDA is set.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from installing import jobs, wheel_contents
from installing.environment import CheckFailed, Environment, require

CHECKOUT = Path(__file__).resolve().parents[2]
PADDLES = ("3.3.1", "3.3.0")
TORCH = "2.13.0"
PADDLEFORMERS, TRANSFORMERS = "paddleformers>=1.2,<1.3", "transformers>=5.17,<6"


@dataclass
class Source:
    """The sources to install, and their wheel for one Python."""

    tree: Path
    wheel: Path | None
    vllm: str | None  # A Python that has vLLM for the CPU.

    def built_wheel(self, user: Environment) -> Path:
        if self.wheel is None:
            folder = tempfile.mkdtemp(dir=user.folder.parent)
            user.run("pip", "wheel", "--no-deps", "--wheel-dir", folder, self.tree)
            (self.wheel,) = Path(folder).iterdir()
        return self.wheel


def from_wheel(user: Environment, source: Source) -> None:
    """The wheel is whole and brings no Paddle; the tuner runs without Paddle, and an op with it."""
    wheel = source.built_wheel(user)
    problems = list(wheel_contents.problems(wheel, wheel_contents.source_files(source.tree)))
    require(not problems, "\n".join(f"the wheel {problem}" for problem in problems))
    user.install(wheel)
    jobs.import_is_refused(user, "install paddlepaddle")
    jobs.tune(user)
    user.install(f"paddlepaddle=={wheel_contents.paddle_version(wheel)}")
    jobs.call_an_op(user)


def with_torch(user: Environment, source: Source) -> None:
    """The wheel's PyTorch ops run with no Paddle."""
    user.install(f"{source.built_wheel(user)}[torch]", f"torch=={TORCH}")
    jobs.import_is_refused(user, "install paddlepaddle")
    jobs.tune(user)
    jobs.call_an_op(user, "torch")


def use_a_model(user: Environment, source: Source) -> None:
    """PaddleFormers needs an older transformers than we do, so the two take turns."""
    jobs.tune_a_model(user)
    if source.vllm:
        with user.borrowing(source.vllm):
            jobs.run_the_model(user, "vllm")
    else:
        print("       vllm: not tried; give --vllm", flush=True)
    user.install("paddlepaddle>=3.3,<3.4", PADDLEFORMERS)
    jobs.run_the_model(user, "paddleformers")
    user.install(f"torch=={TORCH}", TRANSFORMERS)
    jobs.run_the_model(user, "transformers")


def with_models(user: Environment, source: Source) -> None:
    """From the wheel, a model is tuned and runs in vLLM, PaddleFormers and transformers."""
    user.install(source.built_wheel(user))
    use_a_model(user, source)


def under_another_paddle(user: Environment, source: Source) -> None:
    """The wheel leaves another Paddle in place and names the remedy, which works."""
    wheel = source.built_wheel(user)
    built_for = wheel_contents.paddle_version(wheel)
    other = next(version for version in PADDLES if version != built_for)
    user.install(f"paddlepaddle=={other}")
    user.install(wheel)
    jobs.import_is_refused(user, f"for Paddle {built_for}", f"not {other}", "`paddle-tune build`")
    user.run("paddle-tune", "build")
    jobs.tune(user)
    jobs.call_an_op(user)


def from_sdist(user: Environment, source: Source) -> None:
    """The sdist builds with no nvcc on PATH, and says so."""
    user.install("build")
    user.run("python", "-m", "build", "--sdist", "--outdir", "dist", source.tree)
    (sdist,) = (user.folder / "dist").iterdir()
    user.hide_nvcc()
    log = user.install(f"{sdist}[paddle]")
    require("because nvcc is not on PATH" in log, "the build did not say that it has no nvcc")
    jobs.tune(user)
    jobs.call_an_op(user)


def from_git(user: Environment, source: Source) -> None:
    """The same from a git URL."""
    user.install(f"git+{source.tree.as_uri()}")
    use_a_model(user, source)
    jobs.tune(user)
    jobs.call_an_op(user)


def without_isolation(user: Environment, source: Source) -> None:
    """A build in an environment with no Paddle brings none, and the ops can be added later."""
    user.install("setuptools>=77", "cmake", "ninja", "pybind11")
    user.install("--no-build-isolation", source.tree)
    jobs.import_is_refused(user, "install paddlepaddle")
    jobs.tune(user)
    user.install(f"paddlepaddle=={PADDLES[0]}")
    jobs.import_is_refused(user, "not been built", "`paddle-tune build`")
    user.run("paddle-tune", "build")
    jobs.call_an_op(user)


CASES: dict[str, Callable[[Environment, Source], None]] = {
    "wheel": from_wheel,
    "torch": with_torch,
    "models": with_models,
    "git": from_git,
    "other-paddle": under_another_paddle,
    "sdist": from_sdist,
    "no-isolation": without_isolation,
}


def passes(case: str, python: str, source: Source, scratch: Path) -> bool:
    start, failure = time.monotonic(), None
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        try:
            CASES[case](Environment(python, Path(folder)), source)
        except (CheckFailed, OSError) as error:
            failure = error
    verdict = "FAILED" if failure else "ok"
    print(f"{verdict:<7}{case:<13}{time.monotonic() - start:4.0f} s  {python}", flush=True)
    if failure:
        print(failure, file=sys.stderr, flush=True)
    return failure is None


def program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise argparse.ArgumentTypeError(f"there is no program {name!r}")
    return str(Path(path).absolute())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {name:<14}{it.__doc__}" for name, it in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--python", nargs="+", type=program, default=[sys.executable], help="default: this one"
    )
    parser.add_argument("--case", nargs="+", choices=list(CASES), help="default: all")
    parser.add_argument(
        "--wheel", type=Path, help="try this wheel and the checkout's files as they are now"
    )
    parser.add_argument(
        "--vllm",
        type=program,
        metavar="PYTHON",
        help="of the same version, in an environment where vLLM runs on the CPU; it is only read",
    )
    args = parser.parse_args()
    if args.wheel and not args.wheel.is_file():
        parser.error(f"there is no wheel {args.wheel}")
    return args


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="paddle_tune-") as name:
        scratch = Path(name).resolve()
        tree = CHECKOUT if args.wheel else scratch / "clone"
        if not args.wheel:
            subprocess.run(["git", "clone", "--quiet", CHECKOUT, tree], check=True)
        results = []
        for python in args.python:
            source = Source(tree, args.wheel and args.wheel.resolve(), args.vllm)
            results += [passes(case, python, source, scratch) for case in args.case or CASES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
