"""Configs that failed in a block, and the entries that hold them.

Fused, a config runs code that it does not run alone, and blocks are timed at only some M. So a
config that fails in one is kept from its layer at every M.
"""

from collections.abc import Iterable, Mapping

from paddle_tune.store import ranges
from paddle_tune.store.config_file import Entry
from paddle_tune.store.results import Results
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.job import Machine
from paddle_tune.tuning.search import Fault

IN_A_BLOCK = "in a block, "  # Opens the message of such a failure, also in the log.


def configs_of(entry: str, key: TuningKey) -> list[str]:
    return [it.config for it in ranges.ranges_of(entry, 1, key.m)]


class BlockFailures:
    """Those that the log has for these machines and their build."""

    def __init__(self, file: Results | None = None, machines: Iterable[Machine] = ()) -> None:
        ours = {(it.name, it.kernel_version) for it in machines}
        self.by_shape: dict[tuple[str, str, int, int], dict[str, Fault]] = {}
        for it in file.failures if file else ():
            if it.message.startswith(IN_A_BLOCK) and (it.device, it.kernel_version) in ours:
                own = self.by_shape.setdefault((it.device, it.key.op, it.key.n, it.key.k), {})
                own[it.config] = Fault(it.kind, it.message)
        # Each with the config that failed, in place of its whole text.
        self.unsafe = [
            Entry(key, device, config)
            for device, key, entry, _ in (file.results if file and self.by_shape else ())
            for config in sorted(self.of(device, key).keys() & configs_of(entry, key))[:1]
        ]

    def of(self, device: str, key: TuningKey) -> Mapping[str, Fault]:
        """By config."""
        return self.by_shape.get((device, key.op, key.n, key.k), {})
