import importlib.util
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

if importlib.util.find_spec("vllm"):  # Without it, every test here is skipped.
    from loaded_models import load, log, models_inspected_here, one_rank  # noqa: F401
