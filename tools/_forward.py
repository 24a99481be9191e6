"""Runs the script of this name in checks/ or benchmarks/. The scripts' old paths link here."""

import os
import sys
from pathlib import Path

link = Path(__file__)
(script,) = link.parent.glob(f"*/{link.name}")
os.execv(sys.executable, [sys.executable, str(script), *sys.argv[1:]])
