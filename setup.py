"""Builds the core library with CMake and, where Paddle is installed, the Paddle ops.

PADDLE_TUNE_CUDA=OFF leaves the GPU kernels out, and ON insists on them. PADDLE_TUNE_CUDA_ARCHS
limits them to some cards. CMAKE_ARGS goes to CMake.
"""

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
        binding = runpy.run_path(str(ROOT / "paddle_tune" / "binding.py"))
        try:
            binding["paddle_build"]()
        except ImportError as error:  # Paddle is absent, too old, or lacks its GPU driver.
            print(f"Building the tuner without the Paddle ops: {error}")
            print("`paddle-tune build` adds them later.")
        else:
            binding["build_library"](package)

    def _build_core(self, package: Path) -> None:
        # One folder for editable installs and wheels, so each compiles only what has changed.
        build = ROOT / "build" / "cmake"
        # An earlier configuration names tools in a build environment that pip has removed.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        configure = [
            *("-S", str(ROOT), "-B", str(build), "-G", "Ninja"),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DPADDLE_TUNE_CUDA={os.environ.get('PADDLE_TUNE_CUDA') or 'AUTO'}",
            f"-DPADDLE_TUNE_CUDA_ARCHS={os.environ.get('PADDLE_TUNE_CUDA_ARCHS') or 'all'}",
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
        if self.editable_mode:
            super().run()
            return
        package = Path(self.build_lib, "paddle_tune")
        shutil.rmtree(package, ignore_errors=True)  # What an earlier build left would be shipped.
        super().run()
        shutil.copytree(ROOT / "csrc", package / "csrc")


setup(
    ext_modules=[Extension("paddle_tune._core", sources=[])],
    cmdclass={"build_ext": BuildNative, "build_py": BuildWithSources},
)
