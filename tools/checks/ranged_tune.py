"""`paddle-tune` for kill_tunes.py: its winners have ranges of M, as otherwise only a GPU's do."""

import sys
from pathlib import Path
from unittest.mock import patch

sys.path.append(str(Path(__file__).resolve().parents[2]))  # For a build in place.

from paddle_tune import _core, cli
from paddle_tune.store.ranges import Range
from paddle_tune.tuning import session
from paddle_tune.tuning.job import Job, Outcome
from paddle_tune.tuning.local_worker import LocalWorker


class RangingWorker(LocalWorker):
    """Gives a bucket's first slice to another config that was timed."""

    def run(self, job: Job) -> Outcome:
        outcome = super().run(job)
        found, slices = outcome.findings, _core.slices(job.cell.m)
        others = [config for config in found.screen if config != found.winner]
        if found.winner and others and len(slices) > 1:
            rest = Range(slices[0] + 1, slices[-1], found.winner)
            found.ranges = [Range(1, slices[0], others[0]), rest]
        return outcome


if __name__ == "__main__":
    with patch.object(session, "LocalWorker", RangingWorker):
        sys.exit(cli.main(sys.argv[1:]))
