"""Takes the place of the process that measures. Its peers misbehave as their names say."""

import os
import time


def measure(job, supervisor):
    supervisor.send(("device", "card"))
    if "dies_compiling" in job.peers:
        supervisor.send(("suspects", {"dies_compiling"}))
        os._exit(1)
    supervisor.send(("ready", None))
    for case in job.cases:
        names = [peer for peer in job.peers if not job.ban_on(peer, case)]
        for name in names:
            supervisor.send(("suspects", set() if name == "our_fault" else {name}))
            if case.n == 2 and name in ("dies", "our_fault"):
                os._exit(1)
            if case.n == 2 and name == "raises":
                supervisor.send(("failed", "illegal access"))
                return
            if case.n == 2 and name == "hangs":
                time.sleep(60)
        supervisor.send(("row", {"n": case.n, "us": names}))
