"""Builds the core with sanitisers, apart from the checkout, and runs tests or the fuzzer on it.

  address   the core, checkpoints and torch's calls under AddressSanitizer and UBSan; the default
  thread    the tests with threads under ThreadSanitizer
  fuzz      fuzz.py, guided by the core's coverage too; needs clang++

With CUDA 13's nvcc on the PATH, `fuzz` covers the GPU families' host code. It needs no GPU,
and PADDLE_TUNE_CUDA=OFF leaves that out.
Other arguments replace those of pytest, or go to tools/checks/fuzz.py.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
COMMON_FLAGS = "-O1 -g1 -fno-omit-frame-pointer -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
OPTIONS = {
    # Python never frees much of what it allocates, and tests ask for absurd sizes on purpose.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1",
    "PYTHONMALLOC": "malloc",
    "OPENBLAS_NUM_THREADS": "1",  # ThreadSanitizer cannot see how its threads synchronise.
}
# Captured at the level of file descriptors, a sanitiser's last words would be lost.
PYTEST = ("-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider")


class Mode(NamedTuple):
    compiler: str
    sanitizers: str
    program: tuple[str, ...]
    arguments: tuple[str, ...]
    cuda: str = "OFF"


MODES = {
    # The front ends' tests need torch, or skip.
    "address": Mode(
        "g++",
        "address,undefined,float-cast-overflow",
        PYTEST,
        ("tests/core", "tests/checkpoint", "tests/front_ends", "-k", "not paddle"),
    ),
    "thread": Mode("g++", "thread", PYTEST, ("tests/core", "-k", "threads and not forked")),
    "fuzz": Mode(
        "clang++",
        "fuzzer-no-link,address,undefined -fno-sanitize=vptr,function",
        ("tools/checks/fuzz.py",),
        (),
        cuda=os.getenv("PADDLE_TUNE_CUDA", "AUTO"),
    ),
}


def build(mode: Mode, folder: Path) -> Path:
    """Gives a copy of the project whose core is instrumented."""
    objects, copy = folder / "objects", folder / "project"
    settings = {
        "CMAKE_BUILD_TYPE": "Sanitize",  # Unknown to CMake, which so adds no flags of its own.
        "CMAKE_CXX_COMPILER": mode.compiler,
        "CMAKE_CXX_FLAGS": f"-fsanitize={mode.sanitizers} {COMMON_FLAGS}",
        "PADDLE_TUNE_CUDA": mode.cuda,
        "CMAKE_CUDA_FLAGS": "-fdevice-syntax-only",  # No kernel is launched, so none is compiled.
        "Python_EXECUTABLE": sys.executable,
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", objects, "-GNinja", "--no-warn-unused-cli", *definitions],
        check=True,
    )
    subprocess.run(
        ["cmake", "--build", objects, "-j", str(len(os.sched_getaffinity(0)))], check=True
    )
    shutil.rmtree(copy, ignore_errors=True)
    for name in ("csrc", "paddle_tune", "tests", "tools"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    # Its binding is not built here, and Paddle's own exit trips AddressSanitizer.
    (copy / "paddle.py").write_text("raise ModuleNotFoundError('not under a sanitiser')\n")
    samples = folder / "shared"  # Tests look for published checkpoints beside their project.
    samples.unlink(missing_ok=True)
    samples.symlink_to(ROOT.parent / samples.name)
    subprocess.run(["cmake", "--install", objects, "--prefix", copy / "paddle_tune"], check=True)
    return copy


def preloads(name: str) -> str:
    """Python itself is not instrumented, and the sanitiser must find C++ exceptions at start-up."""

    def library(file: str) -> str:
        command = [MODES[name].compiler, f"-print-file-name={file}"]
        return subprocess.check_output(command, text=True).strip()

    if name == "fuzz":
        import atheris

        runtime = os.path.join(atheris.path(), "asan_with_fuzzer.so")
    else:
        runtime = library("libasan.so" if name == "address" else "libtsan.so")
    return f"{runtime} {library('libstdc++.so')}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("mode", nargs="?", choices=MODES, default="address")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "sanitize")
    options, arguments = parser.parse_known_args()
    mode = MODES[options.mode]
    for program in ("cmake", "ninja", mode.compiler):
        if not shutil.which(program):
            parser.error(f"{program} was not found; install it")
    try:
        environment = os.environ | OPTIONS | {"LD_PRELOAD": preloads(options.mode)}
        copy = build(mode, options.folder.resolve() / options.mode)
    except (subprocess.CalledProcessError, ImportError) as error:
        parser.error(str(error))
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(copy), *filter(None, [os.getenv("PYTHONPATH")])]
    )
    command = [sys.executable, *mode.program, *(arguments or mode.arguments)]
    return subprocess.run(command, cwd=copy, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
