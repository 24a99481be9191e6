"""What a user does first with a new install, and what must come of it."""

import json
from pathlib import Path

from installing.environment import Environment, require

_CONFIGS = "fastdeploy_op_configs.json"
_FRONT_ENDS = {
    "paddle": """
import paddle
from paddle_tune import ops
def tensor(array, dtype): return paddle.to_tensor(array, "float32").astype(dtype)
""",
    "torch": """
import torch
from paddle_tune.torch import ops
def tensor(array, dtype): return torch.tensor(array).to(getattr(torch, dtype))
""",
}
_CALL_AN_OP = """
import json, numpy as np, paddle_tune

# Small whole numbers, which fp8 and int4 hold exactly; a 7 in each column makes its scale 1.
rng = np.random.default_rng(0)
x, weight = rng.integers(-7, 8, (16, 512)), rng.integers(-7, 8, (512, 256))
weight[0] = 7
packed, scale = ops.quantize_int4(tensor(weight, "float32"))
out = ops.fp8int4_gemm(tensor(x, "float8_e4m3fn"), packed, scale)
error = np.linalg.norm(out.float().numpy() - x @ weight) / np.linalg.norm(x @ weight)
print(json.dumps(paddle_tune.stats() | {"error": error, "package": paddle_tune.__file__}))
"""
_OUTPUT_ROUNDING = 3e-3
_TINY_MODEL, _MODEL, _MODEL_CONFIGS = (
    Path(__file__).with_name("tiny_model.py"),
    "model",
    "model.json",
)
_LOGPROB_ROUNDING = 0.1  # In bfloat16. The logprobs spread over about 6.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def tune(user: Environment) -> None:
    table = user.run("paddle-tune", "fp8int4", "--n", "256", "--k", "512")
    require("kernel=cpu" in table, f"the tuner printed no table:\n{table}")
    user.run("paddle-tune", "verify", _CONFIGS)


def call_an_op(user: Environment, front_end: str = "paddle") -> None:
    """After `tune`: an op takes its config from the tuned file, and its product is right."""
    program = _FRONT_ENDS[front_end] + _CALL_AN_OP
    output = user.run("python", "-c", program, FLAGS_fastdeploy_op_configs=_CONFIGS)
    result = json.loads(output.splitlines()[-1])
    require(result["package"].startswith(str(user.folder)), f"another copy ran: {result}")
    require((result["hits"], result["misses"]) == (1, 0), f"the op counted no hit: {result}")
    require(result["error"] < _OUTPUT_ROUNDING, f"the op's product is wrong: {result}")


def tune_a_model(user: Environment) -> None:
    user.run("python", _TINY_MODEL, _MODEL, "write")
    user.run("paddle-tune", "tune", _MODEL, "--output", _MODEL_CONFIGS)


def run_the_model(user: Environment, library: str) -> None:
    """After `tune_a_model`: every call finds its entry, and the logprobs are right."""
    tuned = {"FLAGS_fastdeploy_op_configs": _MODEL_CONFIGS, "PADDLE_TUNE_STRICT": "1"}
    output = user.run("python", _TINY_MODEL, _MODEL, library, **tuned, **_OFFLINE)
    require(library != "vllm" or "paddle_tune: serves" in output, "vLLM ran none of our layers")
    result = json.loads((user.folder / _MODEL / f"{library}.json").read_text())
    require(result["package"].startswith(str(user.folder)), f"another copy ran: {result}")
    require(result["error"] < _LOGPROB_ROUNDING, f"{library}'s logprobs are wrong: {result}")
    print(f"       {library}: logprobs within {result['error']:.3f} of float64's", flush=True)


def import_is_refused(user: Environment, *phrases: str) -> None:
    """Importing the ops fails, with every phrase in the error's one line."""
    line = user.run("python", "-c", "import paddle_tune.ops", status=1).splitlines()[-1]
    require(all(phrase in line for phrase in phrases), f"expected {phrases} in: {line}")
