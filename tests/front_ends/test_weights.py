"""The ops and layers on a QuantizedWeight of every format, against float64."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import reference
from random_weights import as_seen, bound, every_format, every_packing, mlp_bound, random_weight
from reference import BFLOAT16, DTYPES, relative_error

from paddle_tune.frontend.activations import Geglu, Swiglu
from paddle_tune.frontend.layers.packed import FORMAT
from paddle_tune.weights import Format

E, K, N = 3, 160, 48
HALVES = pytest.mark.parametrize("dtype", [BFLOAT16, np.float16], ids=["bfloat16", "float16"])


def on(front, rng, format, *shape):
    w, values = random_weight(rng, format, *shape)
    return front.ops.QuantizedWeight.of(w, front.device), values


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


@every_format
@HALVES
def test_gemm_and_the_linear_layer(front, rng, format, dtype):
    (w, values), x, bias = (
        on(front, rng, format, K, N),
        normal(rng, 2, 3, K, dtype=dtype),
        normal(rng, N),
    )
    out = front.ops.gemm(front.tensor(x), w, bias=front.tensor(bias))
    assert front.array(out).dtype == dtype
    assert relative_error(front.array(out), as_seen(x, format) @ values + bias) < bound(
        format, dtype
    )
    layer = front.nn.QuantizedLinear.from_weight(w, bias)
    assert front.same_bits(layer(front.tensor(x)), out)
    assert layer.quantized_weight.codes.data_ptr() == w.codes.data_ptr()


def test_a_converted_weight_has_its_own_memory(front, rng):
    given, _ = random_weight(rng, Format.of(), K, N)
    w = front.ops.QuantizedWeight.of(given, front.device)
    before = front.array(w.dequantize())
    given.codes[...] = 0
    np.testing.assert_array_equal(front.array(w.dequantize()), before)


@every_packing
def test_both_grouped_layouts(front, rng, format):
    (w, values), x = on(front, rng, format, E, K, N), normal(rng, E, 4, K, dtype=BFLOAT16)
    bias, counts = normal(rng, E, N), np.int32([4, 0, 3])
    expected = as_seen(x, format) @ values + bias[:, None]
    live, options = np.arange(4) < counts[:, None], {"bias": front.tensor(bias)}
    out = front.ops.grouped_gemm_masked(front.tensor(x), w, front.tensor(counts), 2, **options)
    assert relative_error(front.array(out)[live], expected[live]) < bound(format, BFLOAT16)
    rows, offsets = front.tensors(np.concatenate([x[live], x[0]]), counts.cumsum())
    out = front.array(front.ops.grouped_gemm(rows, w, offsets, **options))
    assert relative_error(out[:7], expected[live]) < bound(format, BFLOAT16)
    assert not out[7:].any()


def activated(both, activation):
    if isinstance(activation, Swiglu):
        return reference.swiglu(both, *activation)
    return reference.gated(both, "gelu_tanh" if activation.approximate == "tanh" else "gelu")


class Experts:
    def __init__(self, front, rng, format, activation=Swiglu(1.702, 1.5, 1), stack=(E,)):  # noqa: B008
        (gate_up, self.first), (down, self.second) = (
            on(front, rng, format, *stack, k, n) for k, n in ((K, 128), (64, K))
        )
        self.format, self.activation, self.weights = format, activation, (gate_up, down)
        self.biases = normal(rng, *stack, 1, 128), normal(rng, *stack, 1, K)
        biases = front.tensors(*(it[..., 0, :].copy() for it in self.biases))
        self.options = dict(zip(("gate_up_bias", "down_bias"), biases, strict=True))
        self.options["activation"] = activation

    def of(self, x):
        """Every expert's result."""
        both = as_seen(x, self.format) @ self.first + self.biases[0]
        hidden = activated(both.astype(x.dtype).astype(float), self.activation)
        return as_seen(hidden, self.format) @ self.second + self.biases[1]


@every_packing
@pytest.mark.parametrize("activation", [Swiglu(1.702, 1.5, 1), Geglu(), Geglu("tanh")], ids=str)
def test_moe_and_its_layer(front, rng, format, activation):
    experts, x = Experts(front, rng, format, activation), normal(rng, 2, 4, K, dtype=BFLOAT16)
    ids, weights = rng.integers(-1, E + 1, (2, 4, 2)), rng.random((2, 4, 2), np.float32)
    shares = np.stack([(weights * (ids == it)).sum(-1).reshape(8, 1) for it in range(E)])
    expected = (shares * experts.of(x.reshape(8, K))).sum(0).reshape(x.shape)
    inputs = front.tensors(x, ids, weights)
    out = front.ops.moe(*inputs, *experts.weights, **experts.options)
    assert relative_error(front.array(out), expected) < mlp_bound(format)
    layer = front.nn.QuantizedMoE.from_weights(*experts.weights, **experts.options)
    assert (layer.num_experts, layer.hidden_size, layer.intermediate_size) == (E, K, 64)
    assert front.same_bits(layer(*inputs), out)

    # Scales of one send it through the steps between the GEMMs, and must change nothing.
    state, arguments = layer.state_arrays(), {it: getattr(format, it) for it in FORMAT}
    arguments |= {"bias": True, "activation": activation, "scale_dtype": "float32"}
    stepping = type(layer)(E, K, 64, **arguments, pre_quant_scale=True)
    for name, size in ("gate_up", K), ("down", 64):
        state[f"{name}_pre_quant_scale"] = np.ones((E, size), np.float32)
    stepping = type(layer).from_state_dict(state | {"settings": stepping.settings})
    assert relative_error(front.array(front.placed(stepping)(*inputs)), expected) < mlp_bound(
        format
    )


@every_packing
@HALVES
def test_the_mlps(front, rng, format, dtype):
    one, x = Experts(front, rng, format, stack=()), normal(rng, E, 4, K, dtype=dtype)
    out = front.ops.mlp(front.tensor(x), *one.weights, **one.options)
    assert front.array(out).dtype == dtype
    assert relative_error(front.array(out), one.of(x)) < mlp_bound(format)

    many, counts = Experts(front, rng, format), np.int64([4, 0, 3])
    live = np.arange(4) < counts[:, None]
    rows, offsets, counts = front.tensors(x[live], counts.cumsum(), counts)

    def by_hand(both):
        return front.tensor(
            activated(front.array(both).astype(float), many.activation).astype(dtype)
        )

    for options in many.options, many.options | {"activation": by_hand}:
        out = front.ops.grouped_mlp(rows, *many.weights, offsets, **options)
        assert relative_error(front.array(out), many.of(x)[live]) < mlp_bound(format)
        out = front.ops.grouped_mlp_masked(front.tensor(x), *many.weights, counts, 2, **options)
        assert relative_error(front.array(out)[live], many.of(x)[live]) < mlp_bound(format)


def test_rows_that_are_fp8_already(front, rng):
    experts, ops = Experts(front, rng, Format.of("int4", "fp8"), Swiglu(), ()), front.ops
    x = normal(rng, 5, K, dtype=BFLOAT16)
    x_fp8, x_scale = ops.quantize_fp8(front.tensor(x))
    w = experts.weights[0]
    assert front.same_bits(ops.gemm(x_fp8, w, x_scale=x_scale), ops.gemm(front.tensor(x), w))
    options = experts.options | {"activation": ops.swiglu_fp8, "x_scale": x_scale}
    out = front.array(ops.mlp(x_fp8, *experts.weights, **options))
    assert relative_error(out, experts.of(x)) < mlp_bound(experts.format)


@every_packing
def test_a_large_bias_leaves_a_float32_product(front, rng, format):
    (w, values), x = on(front, rng, format, K, N), normal(rng, 4, K, dtype=BFLOAT16)
    layer = front.nn.QuantizedLinear.from_weight(w, np.full(N, 300, np.float32))
    out = front.array(layer(front.tensor(x.astype(np.float32))))
    error = relative_error(out.astype(float) - 300, as_seen(x, format) @ values)
    assert out.dtype == np.float32 and error < (4e-3 if front.gpu else 1e-4)


@every_packing
def test_so_does_that_of_experts(front, rng, format):
    experts, x = Experts(front, rng, format), normal(rng, 4, K, dtype=BFLOAT16)
    options = experts.options | {"down_bias": experts.biases[1][:, 0] + 300}
    layer = front.nn.QuantizedMoE.from_weights(*experts.weights, **options)
    routing = np.zeros((4, 1), np.int32), np.ones((4, 1), np.float32)
    out = front.array(layer(*front.tensors(x.astype(np.float32), *routing)))
    assert relative_error(out.astype(float) - 300, experts.of(x)[0]) < mlp_bound(format)


@every_packing
def test_a_weight_pickles_copies_and_moves(front, rng, format):
    w, values = on(front, rng, format, K, N)
    moved = w.to("cpu").to(front.device)
    for same in pickle.loads(pickle.dumps(w)), copy.deepcopy(w), moved, w.shard("n", 1, 0):
        assert type(same) is front.ops.QuantizedWeight and str(same.device) == str(w.device)
        assert all(map(front.same_bits, same.tensors.values(), w.tensors.values()))
    np.testing.assert_allclose(front.array(w.dequantize()), values, rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["QuantizedLinear", "W4A8Linear"])
def test_from_linear_is_accurate_on_its_defaults(front, rng, family, dtype):
    """The weights have heavy tails, and some channels are far too small for float16 scales."""
    w = (0.02 * rng.standard_t(6, (1024, 32))).astype(np.float32)
    w[:, :16] *= 1e-6
    linear, x = front.module.nn.Linear(1024, 32), normal(rng, 16, 1024, dtype=DTYPES[dtype])
    x *= x.dtype.type(1000)
    with front.module.no_grad():
        linear.weight[:] = front.tensor(w if front.name == "Paddle" else w.T.copy())
        linear.bias[:] = 0
    from_linear, expected = getattr(front.nn, family).from_linear, x.astype(float) @ w
    layers = from_linear(front.placed(linear)), from_linear(linear, groupsize=128, method="absmax")
    out, plainer = (front.array(it(front.tensor(x))) for it in layers)
    assert (out.dtype, layers[0].groupsize) == (x.dtype, 128)
    for channels in slice(16), slice(16, 32):
        errors = [relative_error(it[:, channels], expected[:, channels]) for it in (out, plainer)]
        assert errors[0] < errors[1] < 0.2


def test_errors_name_both_sides(front, rng):
    ops, (w, _), (stack, _) = (
        front.ops,
        on(front, rng, Format.of(), K, N),
        on(front, rng, Format.of(), E, K, N),
    )
    x, offsets = front.tensors(normal(rng, 2, K, dtype=BFLOAT16), np.int32([1, 1, 2]))
    x_fp8, x_scale = ops.quantize_fp8(x)
    routing = front.tensors(np.zeros((2, 1), np.int32), np.ones((2, 1), np.float32))
    for call, said in [
        (lambda: ops.gemm(x[:, :32], w), r"\[2, 32\].*160"),
        (lambda: ops.gemm(x_fp8, w, x_scale=x_scale), "float8.*(16|bfloat16)"),
        (lambda: ops.gemm(x, stack), r"\(3, 160, 48\).*one matrix"),
        (lambda: ops.grouped_gemm(x, w, offsets), r"\(160, 48\).*stack of experts"),
        (lambda: ops.gemm(x, w.codes), "must be a QuantizedWeight .*not Tensor"),
        (lambda: ops.gemm(x, random_weight(rng, w.format, K, N)[0]), f"{front.name}, not .*NumPy"),
        (lambda: ops.fp8int4_gemm(x_fp8, w, w.scale), "tensor, not QuantizedWeight"),
        (lambda: ops.mlp(x, w, w), "48.*160|160.*48|24.*160|160.*24"),
        (lambda: ops.moe(x, *routing, stack, (w.codes, w.scale)), "down must be .*not tuple"),
        (lambda: ops.moe(x, *routing, stack, stack, groupsize=32), "32, but .*groups of 128"),
        (lambda: ops.mlp(x, w, w, activation=Geglu("fast")), "none.*tanh.*fast"),
        (lambda: front.nn.W4A8Linear.from_weight(w), "'16bit', but a W4A8Linear has fp8"),
        (lambda: front.nn.QuantizedMoE.from_weights(stack, w), r"\(3, 160, 48\).*\(160, 48\)"),
        (lambda: ops.quantize(x, method="best"), "absmax or mse, not 'best'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=said):
            call()


def test_packed_tensors_may_be_cut_and_joined(front, rng):
    ops, concat = front.ops, front.module.concat
    q = reference.random_int4(rng, 64, 32)
    weight = ops.pack_int4(front.tensor(q))
    for made, expected in [
        (weight[:, 1:3], q[16:48]),
        (weight[1:], q[:, 16:]),
        (concat([ops.shard_int4(weight, "k", 2, it) for it in (1, 0)], 1), np.roll(q, 32, 0)),
        (concat([weight, weight]), np.tile(q, 2)),
    ]:
        assert front.same_bits(ops.unpack_int4(made), expected)


def test_a_slice_of_a_flat_weight_and_foreign_codes_are_refused(front, rng):
    ops, (x, _) = front.ops, front.ops.quantize_fp8(front.tensor(normal(rng, 2, 128)))
    weight, scale = ops.quantize_int4(front.tensor(normal(rng, 256, 32)), 128)
    cut, layer = weight.reshape([16, 256])[:, :128], front.nn.W4A8Linear(128, 32)
    for call in (
        lambda: ops.fp8int4_gemm(x, cut, scale[0]),
        lambda: ops.shard_int4(cut, "n", 2, 0),
        lambda: ops.QuantizedWeight(Format.of("int4", "fp8", -1), cut, scale[0]),
        lambda: setattr(layer, "weight", cut),
    ):
        with pytest.raises(ValueError, match="slice of a packed weight"):
            call()
    half = weight[:, :8]
    stored = front.tensors(*reference.random_mxfp4(rng, 32, 128))
    for codes, *_ in ops.round_int4(half, scale[:1]), ops.pack_mxfp4(*stored):
        for call in (
            lambda codes=codes: ops.fp8int4_gemm(x, codes, scale[0]),
            lambda codes=codes: setattr(layer, "weight", codes),
        ):
            with pytest.raises(ValueError, match="shape|packed"):
                call()


@pytest.mark.parametrize("way", ["bytecode", "whole"])
def test_weights_as_the_arguments_of_one_traced_graph(front, rng, way):
    ops, format = front.ops, Format.of("int4", "fp8")

    def block(x, ids, offsets, counts, one, many):
        gates = ids.float()
        return [
            ops.gemm(x, one[0]),
            ops.mlp(x, *one, activation=ops.swiglu_fp8),
            ops.grouped_gemm(x, many[0], offsets),
            ops.grouped_gemm_masked(x.reshape([E, 2, K]), many[0], counts, 2),
            ops.grouped_mlp(x, *many, offsets, activation=Geglu("tanh")),
            ops.grouped_mlp_masked(x.reshape([E, 2, K]), *many, counts, 2),
            ops.moe(x, ids, gates, *many),
        ]

    def arguments():
        routing = rng.integers(0, E, (6, 2)), np.int32([1, 1, 6]), np.int32([2] * E)
        weights = (list(Experts(front, rng, format, stack=it).weights) for it in ((), (E,)))
        return *front.tensors(normal(rng, 6, K, dtype=BFLOAT16), *routing), *weights

    if (front.name, way) == ("Paddle", "bytecode"):
        traced = partial(pytest.importorskip("paddle_tensors").translated, block)
    elif front.name == "Paddle":
        traced = front.module.jit.to_static(block, full_graph=True, backend=None)
    elif way == "bytecode":
        traced = front.module.compile(block, fullgraph=True, backend="aot_eager")
    else:
        module = type("Block", (front.module.nn.Module,), {"forward": staticmethod(block)})()
        traced = front.module.export.export(module, arguments()).module()
    for given in arguments(), arguments():
        assert all(map(front.same_bits, traced(*given), block(*given)))
