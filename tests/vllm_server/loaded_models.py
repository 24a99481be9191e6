"""vLLM's own models and loader, with the plugin, in this process and without an engine."""

import gc
import logging
import pickle

import pytest
import torch
from served_models import HIDDEN
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from paddle_tune.vllm import choice

DEVICE = current_platform.device_type
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
SIXTEEN_BIT, FP8 = 6e-3, 7e-2  # With fp8 the reference does not round x.


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    with set_current_vllm_config(VllmConfig()):
        meeting = f"file://{tmp_path_factory.mktemp('ranks') / 'meeting'}"
        distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def models_inspected_here(monkeypatch):
    """vLLM would import itself again for each architecture."""
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(choice, "_logger", logging.getLogger("tested"))  # vLLM's skip the root.
    caplog.set_level(logging.INFO, "tested")
    return caplog


def configure(folder, settings=None, **flags):
    flags = {"quantization": "paddle_tune", "dtype": "bfloat16", "max_model_len": 64} | flags
    if DEVICE == "cuda":
        is_latent = "kv_lora_rank" in (folder / "config.json").read_text()
        flags["attention_backend"] = "TRITON_MLA" if is_latent else "TRITON_ATTN"
    additional = {} if settings is None else {"paddle_tune": settings}
    return EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        additional_config=additional,
        **flags,
    ).create_engine_config()


@pytest.fixture
def load(monkeypatch):
    """Loads one rank's share. No other rank exists, so only single layers can be called."""

    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # It would take most of the time.
    if DEVICE == "cpu":  # As vLLM's CPU worker does.
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)

    def load(folder, settings=None, tp=1, rank=0, **flags):
        config = configure(folder, settings, **flags)
        config.parallel_config.tensor_parallel_size = tp
        config.quant_config = pickle.loads(pickle.dumps(config.quant_config))
        for group in distributed.get_tp_group(), distributed.get_ep_group():
            monkeypatch.setattr(group, "world_size", tp)
            monkeypatch.setattr(group, "rank_in_group", rank)
        with set_current_vllm_config(config):
            return get_model(vllm_config=config)

    return load


def find(model, prefix):
    def is_it(layer):
        names = getattr(layer, "prefix", None), getattr(layer, "layer_name", None)
        return prefix in names and "quant_method" in vars(layer) | layer._modules

    return next(filter(is_it, model.modules()))


def inputs(k=HIDDEN, dtype=torch.bfloat16):
    x = torch.randn(7, k, generator=torch.Generator().manual_seed(0)).to(dtype)
    return x.to(DEVICE), x.double().numpy()
