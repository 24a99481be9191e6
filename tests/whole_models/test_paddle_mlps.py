"""A Paddle model's gated MLP is one op, unless that could differ from its module."""

import copy
import pickle

import numpy as np
import pytest
from paddle_tensors import array, ops_that_ran, paddle, same_bits, tensor, translated
from reference import BFLOAT16, gated, relative_error

from paddle_tune import nn, ops

HIDDEN, WIDTH = 128, 256
FUSED, APART = ["quantized_mlp"], ["quantized_gemm"] * 2
swiglu = paddle.nn.functional.swiglu


class Mlp(paddle.nn.Layer):
    """It branches on its settings, as PaddleFormers' do."""

    def __init__(self, activation=paddle.nn.Silu, fuses=False, dropout=0.0):
        super().__init__()
        self.up_gate_proj = paddle.nn.Linear(HIDDEN, 2 * WIDTH)
        self.down_proj, self.act_fn = paddle.nn.Linear(WIDTH, HIDDEN), activation()
        self.first, self.fuses, self.dropout = "up_gate_proj", fuses, dropout

    def forward(self, x):
        x = getattr(self, self.first)(x)
        if self.fuses:
            x = swiglu(x)
        else:
            gate, up = x.chunk(2, axis=-1)
            x = self.act_fn(gate) * up
        if self.training and self.dropout > 0:
            x = paddle.nn.functional.dropout(x, self.dropout)
        return self.down_proj(x)


def quantized(rng, kind=Mlp, input_format=None, skip=None, **options):
    module = kind(**options)
    for parameter in module.parameters():  # So that the gates reach the bends of their activations.
        spread = parameter.shape[0] ** -0.5 if parameter.ndim == 2 else 1
        parameter.set_value(rng.normal(0, spread, parameter.shape).astype(np.float32))
    nn.quantize_model(module, input_format=input_format, skip=skip)
    module.eval()
    return module


def inputs(rng):
    return tensor(rng.normal(size=(2, 16, HIDDEN)).astype(BFLOAT16))


def exact(module, x, gate="silu"):
    def product(layer, x):
        return x @ array(layer.quantized_weight.dequantize()).astype(np.float64) + array(layer.bias)

    hidden = product(module.up_gate_proj, array(x).astype(np.float64))
    return product(module.down_proj, gated(hidden, gate))


@pytest.fixture
def widened(monkeypatch):
    """CPU Paddle has no bfloat16 activations, so layers that run apart give float32."""
    call = nn.QuantizedLinear.__call__
    monkeypatch.setattr(nn.QuantizedLinear, "__call__", lambda *it: call(*it).astype("float32"))


@pytest.mark.parametrize(
    ("options", "gate", "bound"),
    [
        ({}, "silu", 5e-3),
        ({"activation": paddle.nn.GELU}, "gelu", 5e-3),
        ({"activation": lambda: paddle.nn.GELU("tanh")}, "gelu_tanh", 5e-3),
        ({"activation": paddle.nn.GELU, "fuses": True, "dropout": 0.5}, "silu", 5e-3),
        ({"input_format": "fp8"}, "silu", 0.08),
    ],
)
def test_it_matches_float64(rng, options, gate, bound):
    module, x = quantized(rng, **options), inputs(rng)
    with ops_that_ran() as names:
        out = module(x)
        assert module(x[:0]).shape == [0, 16, HIDDEN]
    assert names == FUSED * 2
    assert relative_error(array(out), exact(module, x, gate)) < bound
    if gate != "silu":  # The two GELUs are closer than the bound.
        weights = module.up_gate_proj.quantized_weight, module.down_proj.quantized_weight
        biases = {"gate_up_bias": module.up_gate_proj.bias, "down_bias": module.down_proj.bias}
        activation = ops.Geglu("none" if gate == "gelu" else "tanh")
        assert same_bits(out, ops.mlp(x, *weights, **biases, activation=activation))


@pytest.mark.parametrize(("dtype", "ran"), [("bfloat16", FUSED), ("float32", APART)])
def test_a_copied_traced_or_saved_one_runs_the_same_ops(rng, tmp_path, dtype, ran):
    module, x = quantized(rng), inputs(rng).astype(dtype)
    expected, spec = module(x), [paddle.static.InputSpec([None, 16, HIDDEN], dtype)]

    def saved(x):
        paddle.jit.save(copy.deepcopy(module), str(tmp_path / "mlp"), spec)
        return paddle.jit.load(str(tmp_path / "mlp"))(x)

    copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    for call in module, *copies, saved, lambda x: translated(module, x):
        with ops_that_ran() as names:
            assert same_bits(call(x), expected)
        assert set(names) == set(ran)


def test_a_hook_that_follows_tracing_counts(rng):
    from paddle.jit.sot.utils import min_graph_size_guard

    module, x = quantized(rng, fuses=True), inputs(rng)
    traced = paddle.jit.to_static(lambda x: module(x), full_graph=False, backend=None)
    with min_graph_size_guard(0):
        assert traced(x).dtype == paddle.bfloat16
        module.up_gate_proj.register_forward_post_hook(lambda *given: given[2].astype("float32"))
        assert traced(x).dtype == paddle.float32


@pytest.mark.parametrize(
    "change",
    [
        lambda it, _: it.up_gate_proj.register_forward_post_hook(lambda *given: given[2][::-1]),
        lambda it, _: it.act_fn.register_forward_post_hook(lambda *given: -given[2]),
        lambda it, _: it.down_proj.register_forward_pre_hook(lambda _, given: -given[0]),
        lambda it, _: setattr(it, "act_fn", paddle.nn.Tanh()),
        lambda it, _: setattr(it.act_fn, "forward", paddle.tanh),
        lambda it, _: setattr(it.act_fn, "_approximate", True),
        lambda it, _: setattr(it, "down_proj", paddle.nn.Sequential(it.act_fn, it.down_proj)),
        lambda it, _: setattr(it, "fuses", True),
        lambda it, _: it.train(),
        lambda it, patch: patch.setattr(paddle.nn.GELU, "forward", lambda self, x: x),
    ],
)
def test_what_is_changed_later_runs_apart(rng, change, monkeypatch, widened):
    module, x = quantized(rng, activation=paddle.nn.GELU), inputs(rng)
    change(module, monkeypatch)
    with ops_that_ran() as names:
        assert same_bits(module(x), Mlp.forward(module, x))
    assert names == APART * 2


class Doubled(Mlp):
    def forward(self, x):
        return 2 * self.down_proj(swiglu(self.up_gate_proj(x)))


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({"kind": Doubled}, APART),
        ({"activation": paddle.nn.ReLU}, APART),
        ({"skip": "down_proj"}, APART[:1]),
    ],
)
def test_other_modules_stay_apart(rng, options, ran, widened):
    module = quantized(rng, **options)
    with ops_that_ran() as names:
        module(inputs(rng))
    assert names == ran
