"""What a wheel must hold, and what it must not."""

import email
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from fnmatch import filter as matching
from pathlib import Path

_BINDING = "paddle_tune/paddle_ops-*.so"
_BUILT_FILES = (
    "paddle_tune/_core.*.so",
    "paddle_tune/libpaddle_tune_core.so",
    _BINDING,
    "*.dist-info/licenses/LICENSE",
)


def source_files(checkout: Path) -> set[str]:
    """The files of the package and of csrc/ that git does not ignore, named as in a wheel."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output([*listing, "paddle_tune", "csrc"], cwd=checkout, text=True)
    return {
        f"paddle_tune/{name.removeprefix('paddle_tune/')}"
        for name in names.split("\0")
        if (checkout / name).is_file()
    }


def problems(wheel: Path, sources: set[str]) -> Iterator[str]:
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
        yield from (f"lacks {name}" for name in sorted(sources - names))
        expected = sources | set(matching(names, "*.dist-info/*"))
        for pattern in _BUILT_FILES:
            found = matching(names, pattern)
            expected.update(found)
            if len(found) != 1:
                yield f"holds {len(found)} files like {pattern}, not one"
        yield from (f"holds the stray file {name}" for name in sorted(names - expected))
        for name in matching(names, "*.dist-info/METADATA"):
            yield from _metadata_problems(archive.read(name))
        for name in sorted(matching(names, "*.so")):
            for path in _library_paths(archive.read(name)):
                if path != "$ORIGIN":
                    yield f"{name} looks for libraries at {path}"


def paddle_version(wheel: Path) -> str:
    """The release of Paddle that the wheel's binding was built for."""
    with zipfile.ZipFile(wheel) as archive:
        return matching(archive.namelist(), _BINDING)[0].split("-")[1]


def _metadata_problems(text: bytes) -> Iterator[str]:
    metadata = email.message_from_bytes(text)
    if metadata["License-Expression"] != "Apache-2.0":
        yield "does not name its licence"
    for requirement in metadata.get_all("Requires-Dist", []):
        if requirement.startswith("paddlepaddle") and 'extra == "paddle"' not in requirement:
            yield f"requires {requirement}, which would overwrite another build of Paddle"


def _library_paths(library: bytes) -> list[str]:
    """A shared library's search paths, and the libraries that it names with their folder."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(library)
        file.flush()
        section = subprocess.check_output(["readelf", "--dynamic", file.name], text=True)
    search = re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", section)
    needed = re.findall(r"\(NEEDED\).*\[(.*/.*)\]", section)
    return [path for paths in search for path in paths.split(":")] + needed
