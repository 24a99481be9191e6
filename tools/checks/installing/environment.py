"""A new virtual environment, and commands run in it as a user would run them."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SETTINGS_OF_THE_DEVELOPER = ("FLAGS_", "PADDLE_TUNE_", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_LINES_OF_A_FAILURE = 40


class CheckFailed(Exception):
    """An install did not behave as the manual says."""


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise CheckFailed(complaint)


class Environment:
    """Commands run in `folder`, which holds no package that Python could import by mistake."""

    def __init__(self, python: str, folder: Path) -> None:
        self.folder = folder
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_SETTINGS_OF_THE_DEVELOPER)
        }
        self.variables["PADDLE_TUNE_CUDA"] = os.environ.get("PADDLE_TUNE_CUDA", "OFF")
        self.variables["CUDA_VISIBLE_DEVICES"] = ""  # CPU Paddle needs a file tuned on the CPU.
        self.run(python, "-m", "venv", "venv")
        self.variables["PATH"] = f"{folder / 'venv' / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def run(self, *command: str | Path, status: int = 0, **variables: str) -> str:
        """The command's output and messages, once it has ended with `status`."""
        words = list(map(str, command))
        result = subprocess.run(
            words,
            cwd=self.folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        tail = "\n".join(result.stdout.splitlines()[-_LINES_OF_A_FAILURE:])
        require(
            result.returncode == status,
            f"`{shlex.join(words)}` ended with {result.returncode}, not {status}:\n{tail}",
        )
        return result.stdout

    def install(self, *arguments: str | Path) -> str:
        return self.run("pip", "install", "--verbose", "--no-compile", *arguments)

    @contextmanager
    def borrowing(self, python: str) -> Iterator[None]:
        """Another environment's packages come after this one's. That one is not changed."""
        where = "import sysconfig; print(sysconfig.get_path('purelib'))"
        ours, theirs = (self.run(it, "-c", where).splitlines()[-1] for it in ("python", python))
        link = Path(ours, "borrowed.pth")
        link.write_text(f"{theirs}\n")
        try:
            yield
        finally:
            link.unlink()

    def hide_nvcc(self) -> None:
        """Leaves the choice of back ends to a build that has no nvcc to find."""
        for name in ("CUDACXX", "CUDA_PATH", "PADDLE_TUNE_CUDA"):
            self.variables.pop(name, None)
        folders = [Path(folder) for folder in self.variables["PATH"].split(os.pathsep)]
        for index, folder in enumerate(folders):
            if (folder / "nvcc").exists():  # The folder may hold g++ too.
                folders[index] = self.folder / f"path-{index}"
                folders[index].mkdir()
                for program in folder.absolute().iterdir():
                    if program.name != "nvcc":
                        (folders[index] / program.name).symlink_to(program)
        self.variables["PATH"] = os.pathsep.join(map(str, folders))
