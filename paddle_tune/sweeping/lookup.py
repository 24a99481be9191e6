"""The configs that sweeps have saved, for a look-up at each launch."""

import math
import warnings
from functools import lru_cache
from numbers import Real
from types import MappingProxyType
from typing import Any

from paddle_tune import _core
from paddle_tune.store import config_file, sweep_entry
from paddle_tune.store.files import StrPath
from paddle_tune.store.sweep_entry import Parameters
from paddle_tune.sweeping.frameworks import choose_device

DEFAULT_PATH = "sweep_configs.json"

_REMEMBERED_SHAPES = 4096

_Shape = frozenset[tuple[str, Any]]


class BestConfigs:
    """One kernel's winners on this device model. The file is read once; configs are read-only."""

    def __init__(self, name: str, path: StrPath = DEFAULT_PATH, device: str | int = "auto") -> None:
        device_name = _core.device_info(choose_device(device))["name"]
        self._configs: dict[_Shape, Parameters] = {}
        others = set()
        for key, owner, config in config_file.read(path).sweep_rows:
            if case := sweep_entry.parse_key(key):
                others.add(f"{case.kernel} on {owner}")
                if (case.kernel, owner) == (name, device_name):
                    shape = frozenset(sweep_entry.values(case.shape).items())
                    self._configs[shape] = MappingProxyType(sweep_entry.values(config))
        if not self._configs:
            warnings.warn(
                f"{path} has no sweep of {name!r} on {device_name}, so every look-up gives None; "
                f"it has {', '.join(sorted(others)) or 'no sweeps'}",
                _core.ConfigWarning,
                stacklevel=2,
            )
        self._nearest = lru_cache(_REMEMBERED_SHAPES)(self._find_nearest)

    def __len__(self) -> int:
        return len(self._configs)

    def get(self, /, **shape: Any) -> Parameters | None:
        """The winner of this very shape."""
        return self._configs.get(frozenset(shape.items()))

    def nearest(self, /, **shape: Any) -> Parameters | None:
        """The winner of the shape whose positive numbers are closest by ratio, the rest equal."""
        return self._nearest(frozenset(shape.items()))

    def _find_nearest(self, shape: _Shape) -> Parameters | None:
        if shape in self._configs:
            return self._configs[shape]
        wanted = dict(shape)
        distances = {other: _distance(wanted, dict(other)) for other in self._configs}
        best = min(distances, key=distances.__getitem__, default=None)
        return None if best is None or distances[best] == math.inf else self._configs[best]


def _distance(a: Parameters, b: Parameters) -> float:
    if a.keys() != b.keys():
        return math.inf
    return sum(
        abs(math.log(a[name]) - math.log(b[name]))
        if _is_size(a[name]) and _is_size(b[name])
        else math.inf
        for name in a
        if a[name] != b[name]
    )


def _is_size(value: Any) -> bool:
    return (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and not value <= 0
        and value < math.inf
    )
