"""Names and compiles the library that holds the Paddle ops.

The library's file name records the Paddle and the sources that it was built from, so one that
does not fit is never opened. setup.py runs this file before the package can be imported, so it
imports nothing from the package.
"""

import hashlib
import importlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
_ENTRY = SOURCES / "bindings" / "paddle_ops.cc"
_CORE_LIBRARY = "paddle_tune_core"
_PREFIX = "paddle_ops-"
_ARCHITECTURES = "PADDLE_CUDA_ARCH_LIST"
_OLDEST_PADDLE = (3, 3)
_UNNUMBERED_PADDLE = (0, 0)  # What a build from Paddle's sources calls itself.


class BuildError(RuntimeError):
    """The binding could not be compiled."""


def import_paddle() -> ModuleType:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No ccache found")
            return importlib.import_module("paddle")
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        remedy = "install paddlepaddle, or paddlepaddle-gpu for a GPU"
        raise ModuleNotFoundError(f"the ops need Paddle 3.3; {remedy}", name="paddle") from None


def paddle_build() -> str:
    """The installed Paddle's version, device and commit: "3.3.1-cpu-76884955"."""
    paddle = import_paddle()
    _refuse_old_paddle(paddle)
    device = f"cuda{paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "cpu"
    return f"{paddle.version.full_version}-{device}-{paddle.version.commit[:8]}"


def library_path(directory: Path = PACKAGE) -> Path:
    """Where the binding for the installed Paddle and these sources belongs."""
    return directory / f"{_PREFIX}{paddle_build()}-{_source_digest()}.so"


def find_library(directory: Path = PACKAGE) -> Path:
    """The binding for the installed Paddle, or an ImportError that says how to get it."""
    path = library_path(directory)
    if path.exists():
        return path
    built_for = {
        other.stem.removeprefix(_PREFIX).rpartition("-")[0] for other in _libraries(directory)
    }
    if not built_for:
        cause = "have not been built"
    elif paddle_build() in built_for:
        cause = "were built from other sources"
    else:
        cause = f"were built for Paddle {', '.join(sorted(built_for))}, not {paddle_build()}"
    raise ImportError(f"paddle_tune's Paddle ops {cause}; run `paddle-tune build`")


def build_library(directory: Path = PACKAGE, *, as_for_gpu: bool = False) -> Path:
    """Compiles the binding beside the core library in `directory`, replacing any other.

    `as_for_gpu` compiles it as GPU Paddle would. That needs CUDA's headers, and runs on any Paddle.
    """
    target = library_path(directory)
    try:
        # Scratch space on the same file system, so that the library appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=directory, prefix=".build-") as scratch:
            output = Path(scratch, target.name)
            _run_compiler(_compiler_arguments(directory, output, as_for_gpu))
            output.replace(target)
        for other in _libraries(directory):
            if other != target:
                other.unlink()
    except OSError as error:
        raise BuildError(f"cannot write to {directory}: {error.strerror}") from error
    return target


def _refuse_old_paddle(paddle: ModuleType) -> None:
    version = paddle.version.full_version
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if _UNNUMBERED_PADDLE < release < _OLDEST_PADDLE:
        # Naming the other distribution would have the user overwrite their own.
        name = "paddlepaddle-gpu" if paddle.is_compiled_with_cuda() else "paddlepaddle"
        raise ImportError(
            f"the ops need Paddle 3.3, not {version}; upgrade {name}, then run `paddle-tune build`"
        )


def _libraries(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"{_PREFIX}*.so"))


def _source_digest() -> str:
    """A hash of the binding's source and of every header of ours that it includes."""
    digest = hashlib.sha256()
    files = [_ENTRY]
    for file in files:
        text = file.read_bytes()
        digest.update(text)
        for name in re.findall(rb'^#include "(.+)"', text, re.MULTILINE):
            header = SOURCES / name.decode()
            if header not in files and header.exists():
                files.append(header)
    return digest.hexdigest()[:8]


def _describe_extension(cuda: bool) -> Any:
    """Paddle's own headers, libraries and flags for a custom op.

    Its build command is not used: it hides compiler errors, takes over setup.py's commands and
    writes absolute library paths into the result.
    """
    cpp_extension = import_paddle().utils.cpp_extension
    # GPU Paddle fails on most values of this variable here, and the binding has no kernels.
    architectures = os.environ.pop(_ARCHITECTURES, None)
    try:
        extension = cpp_extension.CppExtension([str(_ENTRY)])
    finally:
        if architectures is not None:
            os.environ[_ARCHITECTURES] = architectures
    if cuda:  # The binding only passes a stream along, so it links nothing of CUDA's.
        headers = _cuda_headers(cpp_extension.cpp_extension.CUDA_HOME)
        extension.include_dirs += [headers, headers / "cccl"]  # CUDA 13 has Thrust in cccl.
        extension.extra_compile_args.append("-DPADDLE_WITH_CUDA")
    return extension


def _cuda_headers(cuda_home: str | None) -> Path:
    for home in filter(None, (cuda_home, "/usr/local/cuda")):
        if Path(home, "include", "cuda_runtime.h").exists():
            return Path(home, "include")
    raise BuildError("GPU Paddle needs cuda_runtime.h; install the CUDA toolkit or set CUDA_HOME")


def _compiler_arguments(directory: Path, output: Path, as_for_gpu: bool) -> list[str]:
    extension = _describe_extension(cuda=as_for_gpu or import_paddle().is_compiled_with_cuda())
    return [
        *("-std=c++17", "-O2", "-fPIC", "-D_GLIBCXX_USE_CXX11_ABI=1", "-DPADDLE_NO_PYTHON"),
        *extension.extra_compile_args,
        *(f"-I{path}" for path in (SOURCES, *extension.include_dirs)),
        *extension.sources,
        *("-shared", "-s", "-o", str(output)),
        *(f"-L{path}" for path in (directory, *extension.library_dirs)),
        # The core lies beside the binding; Paddle's libraries are in memory before it is opened.
        *(f"-l{_CORE_LIBRARY}", "-Wl,-rpath,$ORIGIN"),
        *extension.extra_link_args,
    ]


def _run_compiler(arguments: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if not compiler or shutil.which(compiler[0]) is None:
        raise BuildError(f"no C++ compiler {shlex.join(compiler)}; install g++ or set CXX")
    if subprocess.run([*compiler, *arguments], check=False).returncode != 0:
        raise BuildError(f"{compiler[0]} could not compile the Paddle ops")
