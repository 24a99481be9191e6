"""Builds the core library with CMake and, where Paddle is installed, the Paddle ops.

PADDLE_TUNE_CUDA=OFF leaves the GPU kernels out, and ON insists on them. CMAKE_ARGS goes to CMake.
"""

import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class BuildNative(build_ext):
    def run(self) -> None:
        # The checkout's own package in an editable install, else the wheel's.
        package = Path(self.get_ext_fullpath("paddle_tune._core")).resolve().parent
        self._build_core(package)
        if importlib.util.find_spec("paddle") is None:
            print("Paddle is not installed: building the tuner without the Paddle ops.")
            print("To add them, install Paddle and run `paddle-tune build`.")
        else:
            runpy.run_path(str(ROOT / "paddle_tune" / "binding.py"))["build_library"](package)

    def _build_core(self, package: Path) -> None:
        build = Path(self.build_temp).resolve() / "cmake"
        configure = [
            # An earlier configuration names tools in a build environment that pip has removed.
            *("--fresh", "-S", str(ROOT), "-B", str(build), "-G", "Ninja"),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DPADDLE_TUNE_CUDA={os.environ.get('PADDLE_TUNE_CUDA', 'AUTO')}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        for arguments in (
            configure,
            ["--build", str(build), "--parallel", jobs],
            ["--install", str(build), "--prefix", str(package)],
        ):
            subprocess.run(["cmake", *arguments], check=True)


class BuildWithSources(build_py):
    """Puts csrc/ into the wheel, for `paddle-tune build`."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "paddle_tune", "csrc")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(ROOT / "csrc", target)


setup(
    ext_modules=[Extension("paddle_tune._core", sources=[])],
    cmdclass={"build_ext": BuildNative, "build_py": BuildWithSources},
)
