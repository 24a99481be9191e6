"""Real servers, against transformers in float32 on the dequantised weights."""

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import checkpoint_files as files
import numpy as np
import pytest
from served_models import VOCABULARY, TinyModel

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

PROMPT = np.random.default_rng(0).integers(1, VOCABULARY, 32).tolist()
NEW_TOKENS = 24
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def server(folder, log, *flags):
    """Yields its address, which is on the loopback interface."""
    import torch

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *flags]
    command += f"--quantization paddle_tune --host 127.0.0.1 --port {port} --dtype bfloat16".split()
    command += ["--skip-tokenizer-init", "--max-model-len=64", "--max-num-seqs=2"]
    command += ["--max-num-batched-tokens=64", f"--kv-cache-memory-bytes={2**26}"]
    command += ["--logprobs-mode=raw_logits"]
    if torch.cuda.is_available():
        command += ["--attention-backend=TRITON_ATTN", "--gpu-memory-utilization=0.05"]
    command += json.loads(os.environ.get("PADDLE_TUNE_TEST_VLLM_FLAGS", "[]"))
    quiet = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=os.environ | quiet, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in (text := log.read_text()):
            assert process.poll() is None and time.monotonic() < deadline, text[-8000:]
            time.sleep(1)
        time.sleep(1)  # It listens just after it says so.
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def completed(address):
    """The new tokens, and the logit of each."""
    body = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/v1/completions", data, headers)
    with DIRECT.open(request, timeout=600) as response:
        (choice,) = json.load(response)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def reference_logits(folder, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -NEW_TOKENS:]
    return logits[range(NEW_TOKENS), tokens].numpy()


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("llama", [], id="dense"),
        pytest.param("qwen3_moe", [], id="experts"),
        pytest.param("qwen3_moe", ["-tp=2", "--enable-expert-parallel"], id="two_ranks"),
    ],
)
def test_a_server_gives_the_models_logits(family, flags, tmp_path):
    import torch

    if flags and torch.cuda.device_count() == 1:
        pytest.skip("needs two cards")
    tiny, log = TinyModel(family, files.gptq, blocks=2), tmp_path / "log"
    with server(tiny.save(tmp_path / "model"), log, *flags) as address:
        tokens, logits = completed(address)
    assert "paddle_tune: serves model.layers.*.mlp." in log.read_text()
    assert ("mlp as one op" in log.read_text()) == (family == "llama")
    assert "nothing replaced" not in log.read_text()
    errors = np.abs(logits - reference_logits(tiny.save_dequantized(tmp_path / "exact"), tokens))
    print(f"median {np.median(errors):.4f}, most {errors.max():.4f}")
    # The logits are near 4. Rounding may send an odd token to another expert.
    assert np.quantile(errors, 0.85) < 0.08


def test_without_the_flag_only_the_name_is_registered():
    program = """
import sys
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins
load_general_plugins()
ours = sorted(it for it in sys.modules if it.startswith("paddle_tune"))
print("paddle_tune" in QUANTIZATION_METHODS, *ours)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines()[-1] == "True paddle_tune paddle_tune.vllm paddle_tune.vllm.config"
