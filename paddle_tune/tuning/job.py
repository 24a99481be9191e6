"""What the tuner and its workers say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from paddle_tune import _core
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning import registry
from paddle_tune.tuning.blocks.plan import Batch
from paddle_tune.tuning.rates import Slowdown
from paddle_tune.tuning.search import FAST, Effort, Fault, Findings, Hints, Samples
from paddle_tune.tuning.workloads.protocol import Describe

DEFAULT_TIMEOUT = 30.0


@dataclass(frozen=True)
class Settings:
    """What all the jobs of a run share."""

    dtype: str = "bfloat16"
    effort: Effort = FAST
    timeout: float = DEFAULT_TIMEOUT  # Seconds of silence, beyond the work's own, that mean a hang.
    describe: Describe = registry.describe  # Reaches the worker by name.


class BlockTask(NamedTuple):
    batch: Batch
    entries: Mapping[TuningKey, str]  # What the file holds for its keys.


class Pick(NamedTuple):
    config: str
    alone: Samples  # Its own times and the heuristic's, if it serves the bucket limit.


class BlockFindings(NamedTuple):
    picks: Mapping[TuningKey, Pick]  # Checked, and only where they differ from the entry.
    us: float
    untuned_us: float


@dataclass(frozen=True)
class Job:
    key: TuningKey
    settings: Settings
    hints: Hints = field(default_factory=Hints)
    faults: Mapping[str, Fault] = field(default_factory=dict)  # Configs to leave out.
    only_check: str | None = None  # Check this entry's output instead of searching.
    one_at_a_time: bool = False
    block: BlockTask | None = None  # Search this instead. The key is one of its keys.


class Machine(NamedTuple):
    """The device and the software that measure."""

    info: "_core.DeviceInfo"
    driver: str
    kernel_version: str

    @property
    def name(self) -> str:
        return self.info["name"]

    @property
    def is_cpu(self) -> bool:
        return self.info["compute_capability"] == 0

    @classmethod
    def here(cls, device: int) -> "Machine":
        driver = "" if device == _core.CPU else _core.driver_version() or ""
        return cls(_core.device_info(device), driver, _core.build_info()["kernel_version"])


@dataclass
class Outcome:
    key: TuningKey
    machine: Machine
    findings: Findings = field(default_factory=Findings)
    failure: Fault | None = None  # Why there is no winner.
    flops: float = 0
    bytes: float = 0
    notice: str | None = None
    slowdown: Slowdown | None = None  # If the card's rates were measured.
    block: BlockFindings | None = None


class Heartbeat(NamedTuple):
    """The worker is alive, and will speak again within `seconds`."""

    seconds: float
    suspect: str | None  # The only config that is running, if there is just one.


class WorkerLostError(RuntimeError):
    """A worker is gone for good, through no fault of its job."""


class Worker(Protocol):
    machine: Machine

    def run(self, job: Job) -> Outcome: ...
    def close(self) -> None:
        """Ends the worker at once. Another thread may be in `run`."""
