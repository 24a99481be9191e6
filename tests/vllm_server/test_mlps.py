"""An MLP of vLLM's as one op of ours, and when it stays apart."""

import re
from functools import partial

import checkpoint_files as files
import numpy as np
import pytest

pytest.importorskip("vllm")

import torch
from loaded_models import MLP, SIXTEEN_BIT, find, inputs
from reference import relative_error
from served_models import WIDTH, TinyModel

import paddle_tune
from paddle_tune.vllm import mlps

pytestmark = pytest.mark.usefixtures("one_rank", "models_inspected_here")


def gated_mlp(tiny, name, x):
    def linear(part, x):
        return x @ tiny.weights[f"{name}.{part}.weight"].T + tiny.weights.get(
            f"{name}.{part}.bias", 0
        )

    gate = linear("gate_proj", x)
    return linear("down_proj", gate * (1 + np.tanh(gate / 2)) / 2 * linear("up_proj", x))


def mlp_of(model, name=MLP):
    down = find(model, f"{name}.down_proj")
    return next(it for it in model.modules() if down in it.children())


def traced_ops(module, x):
    torch.compiler.reset()
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    with torch.no_grad():
        out = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)(x)
        assert torch.equal(out, module(x))
    return re.findall(r"paddle_tune\.quantized_(\w+)", graphs[0].code)


@pytest.mark.parametrize("family", ["llama", "qwen3", "deepseek_v2"])
def test_an_mlp_is_one_op_on_each_rank(family, load, tmp_path, log, monkeypatch):
    has_bias, reduced = family == "llama", []
    tiny = TinyModel(family, files.compressed_tensors, mlp_bias=has_bias)
    tiny.settings |= {"format": "pack-quantized", "ignore": ["lm_head"]}
    for part in ("gate", "up", "down") * has_bias:
        tiny._floats(f"{MLP}.{part}_proj.bias", WIDTH, spread=1)
    name = f"{MLP}.shared_experts" if family == "deepseek_v2" else MLP
    monkeypatch.setattr(mlps, "tensor_model_parallel_all_reduce", lambda x: reduced.append(0) or x)
    ranks = [mlp_of(load(tiny.save(tmp_path), tp=2, rank=it), name) for it in range(2)]
    x, exact = inputs()
    got = sum(it(x).double().cpu().numpy() for it in ranks)
    assert relative_error(got, gated_mlp(tiny, name, exact)) < 2 * SIXTEEN_BIT
    assert len(reduced) == (2 if name == MLP else 0)  # vLLM sums shared experts with the others.
    assert f"runs {name.replace('0', '*')} as one op" in log.text
    assert traced_ops(ranks[0], x) == ["mlp"]


def test_a_fused_mlp_has_the_keys_of_its_layers_and_gives_way_to_hooks(load, tmp_path):
    folder, file = TinyModel("qwen3", files.gptq).save(tmp_path / "model"), tmp_path / "configs"
    paddle_tune.ensure_tuned(folder, server="vllm", output=file, m=[21])
    module, x = mlp_of(load(folder, {"op_configs": str(file)})), inputs()[0].repeat(3, 1)
    fused, seen = module(x), []
    assert (paddle_tune.stats()["hits"], paddle_tune.stats()["missed"]) == (2, [])
    module.act_fn.register_forward_hook(lambda *_: seen.append(0))
    apart = module(x)
    assert len(seen) == 1
    assert relative_error(*(it.double().cpu().numpy() for it in (fused, apart))) < 2 * SIXTEEN_BIT


@pytest.mark.parametrize(
    ("writer", "flags", "reason"),
    [
        (partial(files.gptq, order=1), {}, "a projection is padded, or reorders"),
        (files.gptq, {"dtype": "float16"}, "only bfloat16"),
        (files.gptq, {"enable_lora": True}, "LoRA is on"),
        (files.gptq, {"settings": {"fuse_mlps": False}}, "fuse_mlps is false"),
    ],
)
def test_mlps_that_stay_apart(writer, flags, reason, load, tmp_path, log):
    tiny = TinyModel("qwen3", writer)
    module = mlp_of(load(tiny.save(tmp_path), **flags))
    x, exact = inputs(dtype=getattr(torch, flags.get("dtype", "bfloat16")))
    got = module(x).double().cpu().numpy()
    assert relative_error(got, gated_mlp(tiny, MLP, exact)) < 2 * SIXTEEN_BIT
    assert f"runs model.layers.*.mlp as separate layers: {reason}" in log.text
    assert traced_ops(module, x) == ["gemm", "gemm"]
