"""The lock over the runtime's state. A fork waits for it, so a child never finds it held."""

import os
import threading

LOCK = threading.RLock()

os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
