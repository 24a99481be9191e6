"""A dense MLP or a shared expert is one op, unless that could differ from its module."""

import json

import numpy as np
import pytest
from command_line import run
from paddle_tensors import array, ops_that_ran, paddle, same_bits, tensor
from reference import DTYPES, gated, relative_error
from weight_only_reference import stored

import paddle_tune
from paddle_tune import runtime

HIDDEN, WIDTH = 128, 192
FUSED, APART = ["quantized_mlp"], ["quantized_gemm"] * 2


class Mlp(paddle.nn.Layer):
    def __init__(self, server, settings, with_bias=False, reduces=True, width=WIDTH, **activation):
        super().__init__()
        self.fd_config, prefix = settings, "layers.3.mlp"
        self.up_gate_proj = server.MergedLinear(
            settings, f"{prefix}.up_gate_proj", HIDDEN, 2 * width, with_bias, output_dim=True
        )
        self.down_proj = server.RowLinear(
            settings, f"{prefix}.down_proj", width, HIDDEN, with_bias, reduces
        )
        self.act_fn = server.SiluAndMul(**activation)

    def forward(self, hidden_states, forward_meta=None):
        return self.down_proj(self.act_fn(self.up_gate_proj(hidden_states)))


def normal(rng, *shape, dtype="bfloat16", spread=1.0):
    return rng.normal(0, spread, shape).astype(DTYPES[dtype])


def built(server, kind=Mlp, quantization="wint4", tp=1, dtype="bfloat16", **options):
    return kind(server, server.settings(quantization=quantization, tp=tp, dtype=dtype), **options)


def loaded(module, rng):
    for layer in module.up_gate_proj, module.down_proj:
        (k, n), dtype = layer.weight_shape, layer._dtype
        state = {layer.weight_key: tensor(normal(rng, k, n, dtype=dtype, spread=k**-0.5))}
        layer.load_state_dict(state | {f"{layer.prefix}.bias": tensor(normal(rng, n, dtype=dtype))})
    return module


def exact(module, x):
    def product(layer, x):
        bias = array(layer.bias).astype(np.float64) if layer.with_bias else 0
        return x @ array(layer.quant_method._weight.dequantize()).astype(np.float64) + bias

    return product(module.down_proj, gated(product(module.up_gate_proj, x.astype(np.float64))))


@pytest.mark.parametrize(
    ("options", "ranks", "bound"),
    [
        ({}, 1, 6e-3),
        ({"quantization": "wint8", "with_bias": True}, 1, 6e-3),
        ({"tp": 2, "with_bias": True}, 2, 6e-3),
        ({"tp": 2, "reduces": False}, 1, 6e-3),  # As shared experts have it.
        ({"quantization": "w4afp8", "width": 256}, 1, 0.08),
        ({"quantization": "w4afp8", "width": 256, "dtype": "float16"}, 1, 0.08),
    ],
)
def test_it_is_as_accurate_as_its_layers(server, rng, capsys, options, ranks, bound):
    module = loaded(built(server, **options), rng)
    assert "runs layers.*.mlp as one op" in capsys.readouterr().err
    x = normal(rng, 33, HIDDEN, dtype=module.down_proj._dtype)
    with ops_that_ran() as names:
        fused = module(tensor(x), object())
        assert same_bits(fused, module(hidden_states=tensor(x), forward_meta=None))
        apart = Mlp.forward(module, tensor(x))
        assert module(tensor(x[:0])).shape == [0, HIDDEN]
    assert names == FUSED * 2 + APART + FUSED
    errors = [relative_error(array(it), ranks * exact(module, x)) for it in (fused, apart)]
    assert errors[0] < min(1.1 * errors[1], bound)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_streaming_loader_fuses_after_the_last_layer(server, rng, is_quantized):
    with paddle.LazyGuard():
        settings = server.settings("default_v1", quantization="wint8", is_quantized=is_quantized)
        module = Mlp(server, settings)
    for layer in module.down_proj, module.up_gate_proj:
        assert type(module) is Mlp
        w = normal(rng, *layer.weight_shape, spread=0.1)
        if is_quantized:
            for parameter, value in zip(
                (layer.weight, layer.weight_scale), stored(w, 8), strict=True
            ):
                parameter.initialize()
                parameter.set_value(value)
        elif layer is module.down_proj:
            layer.weight.weight_loader(layer.weight, tensor(w))
        else:
            for half, name in zip(np.hsplit(w, 2), ("gate", "up"), strict=True):
                layer.weight.weight_loader(layer.weight, tensor(half), name)
        layer.quant_method.process_weights_after_loading(layer)
    x = normal(rng, 5, HIDDEN)
    with ops_that_ran() as names:
        assert relative_error(array(module(tensor(x))), exact(module, x)) < 6e-3
    assert names == FUSED


def test_reloaded_weights_count(server, rng, capsys):
    module, x = loaded(loaded(built(server), rng), rng), normal(rng, 5, HIDDEN)
    assert relative_error(array(module(tensor(x))), exact(module, x)) < 6e-3
    assert "separate layers" not in capsys.readouterr().err


@pytest.mark.parametrize("quantization", ["wint4", "w4afp8"])
def test_it_is_one_graph_under_sot(server, rng, quantization):
    options = {"quantization": quantization, "tp": 2, "with_bias": True}
    first, second = (loaded(built(server, width=it, **options), rng) for it in (256, 128))

    def forward(x):
        return second(hidden_states=first(x, None), forward_meta=None)

    *warm_up, last = [(tensor(normal(rng, tokens, HIDDEN)),) for tokens in (2, 5, 9)]
    with ops_that_ran() as names:
        graph = server.warmed_up(forward, warm_up)
    assert set(names) == set(FUSED)
    assert same_bits(graph(*last), forward(*last))


def test_tuning_covers_its_calls(server, rng, tmp_path, monkeypatch):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_attention_heads": 2}
    config = sizes | {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--for", "fastdeploy", "--quantization", "wint4", "--device", "cpu", "--m", "2"
    assert run("tune", str(tmp_path), *flags).status == 0
    module = loaded(built(server), rng)
    runtime.reset()
    monkeypatch.setenv("FLAGS_fastdeploy_op_configs", runtime.TUNE_FILE)
    with ops_that_ran() as names:
        module(tensor(normal(rng, 2, HIDDEN)))
    assert names == FUSED
    assert (paddle_tune.stats()["hits"], paddle_tune.stats()["misses"]) == (2, 0)


def negated(x):
    return (-x.astype("float32")).astype(x.dtype)


def negating(owner, name):
    plain = getattr(owner, name)
    setattr(owner, name, lambda *given: negated(plain(*given)))


CHANGES = [
    lambda it: it.up_gate_proj.register_forward_post_hook(lambda *given: negated(given[2])),
    lambda it: it.down_proj.register_forward_pre_hook(lambda _, given: negated(given[0])),
    lambda it: negating(it.act_fn, "forward"),
    lambda it: negating(it.up_gate_proj.quant_method, "apply"),
    lambda it: setattr(it, "act_fn", type(it.act_fn)(act_method="geglu")),
    lambda it: setattr(it.act_fn, "quant_scale", 3.0),
    lambda it: setattr(it.act_fn, "bias", paddle.ones([2 * WIDTH])),
    lambda it: setattr(it.down_proj, "split_token", True),
    lambda it: setattr(it, "down_proj", paddle.nn.Sequential(paddle.nn.Identity(), it.down_proj)),
]


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_changed_later_runs_apart(server, rng, change):
    module, x = loaded(built(server), rng), tensor(normal(rng, 5, HIDDEN))
    change(module)
    with ops_that_ran() as names:
        assert same_bits(module(x), Mlp.forward(module, x))
    assert names == APART * 2


class Residual(Mlp):
    def forward(self, x):
        return paddle.concat([self.down_proj(self.act_fn(self.up_gate_proj(x))), x])


class ReadsMeta(Mlp):
    def forward(self, x, forward_meta=None):
        out = self.down_proj(self.act_fn(self.up_gate_proj(x)))
        return out if forward_meta is None else x


class SplitsTokens(Mlp):
    def __init__(self, *given):
        super().__init__(*given)
        self.down_proj.split_token = True


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": Residual}, "Residual does more than"),
        ({"kind": ReadsMeta}, "ReadsMeta does more than"),
        ({"kind": SplitsTokens}, "its down_proj is not just a GEMM and its all-reduce"),
        ({"act_method": "geglu"}, "its act_fn is not just plain SwiGLU"),
        ({"quant_scale": 2.0}, "its act_fn is not just plain SwiGLU"),
        ({"bias": paddle.ones([2 * WIDTH])}, "its act_fn is not just plain SwiGLU"),
        ({"dtype": "float16"}, "only bfloat16 is fused"),
    ],
)
def test_what_does_more_stays_apart(server, rng, capsys, options, reason):
    module = loaded(built(server, **options), rng)
    assert f"runs layers.*.mlp as separate layers: {reason}" in capsys.readouterr().err
    with ops_that_ran() as names:
        module(tensor(normal(rng, 5, HIDDEN, dtype=module.down_proj._dtype)))
    assert names == APART


def test_a_projection_of_fastdeploys_stays_its_own(server, rng, capsys):
    module = built(server, width=96)
    layer = module.up_gate_proj
    layer.load_state_dict({layer.weight_key: tensor(normal(rng, HIDDEN, 192))})
    assert "as separate layers: a projection is not ours" in capsys.readouterr().err
    with pytest.raises(server.KernelReached):
        module(tensor(normal(rng, 5, HIDDEN)))
