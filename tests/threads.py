"""Counts how often the core ranks a cell's configs, which it reports each time as a miss."""

import threading

from paddle_tune import _core


def rankings_on_a_worker_thread(monkeypatch, call, times=20):
    """The main thread only waits, so it delivers none of the core's news meanwhile."""
    ranked, take_news = [], _core.take_news

    def counting():
        warnings, misses = take_news()
        ranked.extend(misses)
        return warnings, misses

    monkeypatch.setattr(_core, "take_news", counting)
    worker = threading.Thread(target=lambda: [call() for _ in range(times)])
    worker.start()
    worker.join()
    counting()
    assert _core.counters()["misses"] == times
    return len(ranked)
