import copy

import numpy as np
import pytest
import reference
from command_line import ROOT
from paddle_tensors import array, paddle, same_bits, tensor
from reference import DTYPES, ERROR_BOUND, relative_error

from paddle_tune.nn import W4A8Linear


def linear(rng, bias=True):
    layer = paddle.nn.Linear(192, 32, bias_attr=None if bias else False)
    for parameter in layer.parameters():
        parameter.set_value(rng.normal(size=parameter.shape).astype(np.float32))
    return layer


@pytest.mark.parametrize("dtype", sorted(DTYPES))
@pytest.mark.parametrize(("groupsize", "bias"), [(-1, True), (128, False)])
def test_matches_the_quantised_product(rng, dtype, groupsize, bias):
    original, x = linear(rng, bias), rng.normal(size=(2, 5, 192)).astype(DTYPES[dtype])
    out = array(W4A8Linear.from_linear(original, groupsize)(tensor(x)))
    x_fp8, x_scale = reference.quantize_fp8(x)
    expected = reference.fp8int4_gemm(
        x_fp8,
        *reference.quantize_int4(original.weight.numpy(), groupsize),
        bias=original.bias.numpy() if bias else None,
        x_scale=x_scale,
        groupsize=groupsize,
    )
    assert out.dtype == x.dtype
    assert relative_error(out, expected) < ERROR_BOUND.get(dtype, ERROR_BOUND["bfloat16"])


def test_state_dict_round_trips_through_a_file(rng, tmp_path):
    model = paddle.nn.Sequential(W4A8Linear.from_linear(linear(rng), 64))
    paddle.save(model.state_dict(), str(tmp_path / "state"))
    restored = paddle.nn.Sequential(W4A8Linear(192, 32, groupsize=64))
    assert restored.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    x = paddle.randn([3, 192])
    assert same_bits(restored(x), model(x))


def test_a_stored_state_dict_of_layout_1_still_loads():
    stored = dict(np.load(ROOT / "tests" / "samples" / "w4a8_linear_v1.npz"))
    dense = stored.pop("dense_weight")
    layer = W4A8Linear(*dense.shape, groupsize=32)
    assert layer.set_state_dict(stored) == ([], [])
    out = layer(paddle.eye(len(dense)).astype("float16"))
    assert relative_error(out.numpy(), dense + stored["bias"]) < ERROR_BOUND["float16"]


@pytest.mark.parametrize("copied", [False, True])
def test_another_layout_is_refused_before_anything_loads(rng, copied):
    state = paddle.nn.Sequential(W4A8Linear.from_linear(linear(rng))).state_dict()
    state["0.layout_version"] = paddle.to_tensor([2], "int32")
    model = paddle.nn.Sequential(W4A8Linear(192, 32))
    model = copy.deepcopy(model) if copied else model
    with pytest.raises(ValueError, match="layout 2.*reads layout 1"):
        model.set_state_dict(state)
    assert not model[0].weight.numpy().any()


def test_saved_as_a_static_program(rng, tmp_path):
    layer = W4A8Linear.from_linear(linear(rng))
    static = paddle.jit.to_static(
        copy.deepcopy(layer), [paddle.static.InputSpec([None, 192])], full_graph=True
    )
    paddle.jit.save(static, str(tmp_path / "model"))
    loaded = paddle.jit.load(str(tmp_path / "model"))
    for m in (1, 6):
        x = paddle.randn([m, 192])
        assert same_bits(loaded(x), layer(x))


@pytest.mark.parametrize("full_graph", [True, False])
def test_traced_behind_a_trainable_layer(rng, full_graph):
    from paddle.jit.sot.utils import min_graph_size_guard

    model = paddle.nn.Sequential(paddle.nn.Linear(8, 192), W4A8Linear.from_linear(linear(rng)))
    x = paddle.randn([3, 8])
    expected = model(x).numpy()
    with min_graph_size_guard(0):
        out = paddle.jit.to_static(model, full_graph=full_graph, backend=None)(x)
    assert relative_error(out.numpy(), expected) < ERROR_BOUND["bfloat16"]


def test_casting_a_model_leaves_the_packed_weights(rng):
    model = paddle.nn.Sequential(W4A8Linear.from_linear(linear(rng)))
    x = paddle.randn([3, 192]).astype("bfloat16")
    expected = model(x)
    model.to(dtype="bfloat16")
    model.to("cpu", "float16")
    assert same_bits(model(x), expected)


def test_bad_arguments():
    with pytest.raises(ValueError, match="1368.*16"):
        W4A8Linear.from_linear(paddle.nn.Linear(1368, 16))
    with pytest.raises(ValueError, match="groupsize"):
        W4A8Linear(32, 32, groupsize=7)
    with pytest.raises(TypeError, match="Linear, not ReLU"):
        W4A8Linear.from_linear(paddle.nn.ReLU())
