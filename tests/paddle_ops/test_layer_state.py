"""Every kind of layer through its state dict, to_static and a saved program."""

import copy
import pickle
from functools import partial

import layer_kinds
import numpy as np
import pytest
import reference
from command_line import ROOT
from layer_kinds import HIDDEN, every_kind
from paddle_tensors import array, paddle, same_bits, tensors

from paddle_tune import nn, ops
from paddle_tune.nn import W4A8Linear, W4A8MoE

SAMPLES = ROOT / "tests" / "samples"
linear, moe = partial(W4A8Linear, HIDDEN, 32), partial(W4A8MoE, 2, HIDDEN, 32)
KINDS = {kind: partial(layer_kinds.empty, nn, kind) for kind in layer_kinds.KINDS}
filled = partial(layer_kinds.filled, nn)


def inputs_for(rng, kind, tokens=5):
    return tensors(*layer_kinds.inputs_for(rng, kind, tokens))


@every_kind
def test_a_state_dict_round_trips(rng, tmp_path, kind):
    layer, inputs, path = filled(rng, kind), inputs_for(rng, kind), str(tmp_path / "state")
    expected = layer(*inputs)
    assert np.isfinite(array(expected)).all() and array(expected).any()
    paddle.save(paddle.nn.LayerList([layer]).state_dict(), path)
    model = paddle.nn.LayerList([KINDS[kind]()])
    assert model.set_state_dict(paddle.load(path)) == ([], [])
    model.to(dtype="float16")
    direct = KINDS[kind]()
    direct.set_state_dict(layer.state_dict())
    others = type(layer).from_state_dict(layer.state_dict()), copy.deepcopy(layer)
    for restored in model[0], direct, *others:
        assert same_bits(restored(*inputs), expected)


@every_kind
def test_a_stored_state_dict_gives_its_stored_output(kind):
    stored = np.load(SAMPLES / "layers_v2.npz")
    own = {name.partition(".")[2]: stored[name] for name in stored if name.startswith(f"{kind}.")}
    inputs, expected = inputs_for(np.random.default_rng(0), kind), own.pop("output")
    layer = KINDS[kind]()
    assert layer.set_state_dict(own) == ([], [])
    for restored in layer, type(layer).from_state_dict(own):
        assert reference.relative_error(array(restored(*inputs)), expected) < 3e-3


def test_a_layer_that_release_0_1_pickled():
    layer, x, expected = pickle.loads((SAMPLES / "w4a8_linear_v1.pickle").read_bytes())
    assert reference.relative_error(array(layer(*tensors(x))), expected) < 3e-3
    assert list(layer.state_dict()) == ["layout_version", "weight", "scale", "bias"]


@pytest.mark.parametrize(
    ("saved", "make", "said"),
    [
        ("linear_zero_points", KINDS["linear"], "layout 2.*from_state_dict"),
        ("linear", KINDS["linear_zero_points"], "layout 1.*from_state_dict"),
        ("linear_mxfp4", partial(linear, weight_format="mxfp4"), "hadamard_block_size=16.* 0"),
        ("moe", partial(moe, groupsize=32, zero_points=True), "first_expert=1.* 0"),
        ("moe_mxfp4", partial(moe, weight_format="mxfp4", bias=True), "activation"),
    ],
)
def test_another_layers_state_is_refused_before_anything_loads(rng, saved, make, said):
    state, model = paddle.nn.LayerList([filled(rng, saved)]).state_dict(), paddle.nn.LayerList()
    model.append(copy.deepcopy(make()))
    with pytest.raises(ValueError, match=said):
        model.set_state_dict(state)
    assert not any(it.any() for name, it in model[0].state_arrays().items() if "weight" in name)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"layout_version": np.int32([3])}, "layout 3.*upgrade"),
        ({"settings": np.zeros(512, np.uint8)}, "damaged"),
        ({"down_scale": np.zeros((2, 64), np.float16)}, r"down_scale is float16 \[2, 64\]"),
        (linear(scale_dtype="float32").state_arrays(), "not that of a W4A8MoE"),
    ],
)
def test_a_bad_state_dict(change, said):
    with pytest.raises(ValueError, match=said):
        W4A8MoE.from_state_dict(KINDS["moe"]().state_arrays() | change)


def test_integer_zero_points_are_refused_with_the_conversion():
    layer, integers = KINDS["linear_zero_points"](), paddle.zeros([2, 32], "int32")
    state, x = layer.state_dict() | {"zero_points": integers}, paddle.ones([1, HIDDEN])
    operands = ops.quantize_fp8(x)[0], layer.weight, layer.scale
    for refused in (
        lambda: W4A8Linear.from_state_dict(state),
        lambda: layer.set_state_dict(state),
        lambda: ops.fp8int4_gemm(*operands, zero_points=integers, groupsize=32),
    ):
        with pytest.raises(TypeError, match=r"zero_points is int32.*offset.*\(8 - z\) \* scale"):
            refused()


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (partial(linear, zero_points=True), "groupsize"),
        (partial(linear, weight_format="fp8_block"), "int4 or mxfp4"),
        (partial(linear, weight_format="mxfp4", groupsize=64), "no groupsize"),
        (partial(linear, hadamard_block_size=24), "power of two"),
        (partial(moe, hadamard_block_size=64), "does not divide"),
        (partial(moe, weight_format="fp8_block", bias=True), "no bias"),
        (partial(moe, first_expert=-1), "first_expert is -1"),
        (partial(W4A8MoE, 2, 64, 24), "I=24"),
    ],
)
def test_bad_arguments(make, said):
    with pytest.raises(ValueError, match=said):
        make()


@every_kind
def test_translated_and_saved_for_any_count_of_tokens(rng, tmp_path, kind):
    from paddle.jit.sot.utils import min_graph_size_guard, strict_mode_guard

    layer, inputs = filled(rng, kind), inputs_for(rng, kind)
    with min_graph_size_guard(0), strict_mode_guard(True):
        translated = paddle.jit.to_static(copy.deepcopy(layer), full_graph=False, backend=None)
        assert same_bits(translated(*inputs), layer(*inputs))
    specs = [paddle.static.InputSpec([None, it.shape[1]], it.dtype) for it in inputs]
    paddle.jit.save(copy.deepcopy(layer), str(tmp_path / "model"), specs)
    loaded = paddle.jit.load(str(tmp_path / "model"))
    for tokens in 0, 1, 7:
        inputs = inputs_for(rng, kind, tokens)
        assert same_bits(loaded(*inputs), layer(*inputs))


@pytest.mark.parametrize("method", ["set_state_dict", "set_dict", "load_dict"])
def test_a_load_by_the_tensors_own_names_is_checked(rng, method):
    layer, state = linear(groupsize=64), filled(rng, "linear").state_dict()
    state = {getattr(layer, name).name: it for name, it in state.items()}
    with pytest.raises(ValueError, match="scale has shape"):
        getattr(layer, method)(state, use_structured_name=False)


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_set_value_gives_what_a_load_left_out(rng):
    source, layer, inputs = filled(rng, "linear"), KINDS["linear"](), inputs_for(rng, "linear")
    layer.set_state_dict({"weight": source.weight, "scale": source.scale})
    layer.bias.set_value(source.bias)
    assert same_bits(layer(*inputs), source(*inputs))
