"""A state dict that does not fit a layer never gives a wrong answer, however it is loaded."""

import copy

import numpy as np
import pytest
from layer_kinds import HIDDEN, empty, every_kind, filled, inputs_for

pytestmark = pytest.mark.filterwarnings("ignore:Skip loading")
every_depth = pytest.mark.parametrize("depth", [0, 2])


def load(front, layer, state, depth=1):
    """As leniently as the framework can, into the layer or into a model `depth` levels above."""
    model, tensors = layer, front.tensors(*state.values())
    for _ in range(depth):
        model = front.module.nn.Sequential(model)
    state = dict(zip(("0." * depth + name for name in state), tensors, strict=True))
    if front.name == "Paddle":
        model.set_state_dict(state)
    else:
        model.load_state_dict(state, strict=False)


def output(front, layer, kind):
    inputs = inputs_for(np.random.default_rng(0), kind)
    return front.array(front.placed(layer)(*front.tensors(*inputs)))


def without(state, *names):
    return {name: it for name, it in state.items() if name not in names}


@every_depth
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"groupsize": 64}, r"scale has shape \[2, 32\], but must be \[1, 32\].*groupsize"),
        ({}, r"scale has shape \[2, 32\], but must be \[32\]"),
        ({"groupsize": 32, "bias": False}, "has (0.0.)?bias, but this layer has none"),
    ],
)
def test_version_1_with_other_arguments(front, rng, depth, arguments, said):
    layer = front.nn.W4A8Linear(HIDDEN, 32, **arguments)
    with pytest.raises(ValueError, match=said):
        load(front, layer, filled(front.nn, rng, "linear").state_arrays(), depth)
    assert not layer.state_arrays()["weight"].any()


@every_kind
def test_any_tensor_of_another_shape_or_dtype_changes_nothing(front, rng, kind):
    layer, state = filled(front.nn, rng, kind), filled(front.nn, rng, kind).state_arrays()
    expected = output(front, layer, kind)
    for name, it in without(state, "layout_version", "settings").items():
        for wrong in np.concatenate([it, it]), it.astype(np.float64):
            with pytest.raises(ValueError, match=f"0.{name} (has shape|is .*float64)"):
                load(front, layer, state | {name: wrong})
    assert front.same_bits(output(front, layer, kind), expected)


@every_kind
@every_depth
def test_any_missing_tensor_is_refused_until_it_comes(front, rng, kind, depth):
    source = filled(front.nn, rng, kind)
    state, expected = source.state_arrays(), output(front, source, kind)
    is_version_1 = "settings" not in state  # The next test has what that version lets pass.
    for name in without(state, "layout_version", *["bias"] * is_version_1):
        for layer in empty(front.nn, kind), *[filled(front.nn, rng, kind)] * (not is_version_1):
            load(front, layer, without(state, name), depth)
            for it in layer, copy.deepcopy(layer):
                with pytest.raises(ValueError, match=f"lacks its {name};"):
                    output(front, it, kind)
            load(front, layer, {name: state[name]}, depth)
            assert front.same_bits(output(front, layer, kind), expected)


@every_depth
def test_version_1_takes_the_partial_loads_that_the_first_release_took(front, rng, depth):
    def check(layer, state):
        expected = output(front, front.nn.W4A8Linear.from_state_dict(state), "linear")
        assert front.same_bits(output(front, layer, "linear"), expected)

    state, other = (filled(front.nn, rng, "linear").state_arrays() for _ in range(2))
    layer = empty(front.nn, "linear")
    load(front, layer, without(state, "bias"), depth)
    check(layer, state | {"bias": np.zeros_like(state["bias"])})
    for name in "bias", "scale", "weight":
        load(front, layer, {name: other[name]}, depth)
        state[name] = other[name]
        check(layer, state)


@every_kind
@pytest.mark.parametrize("order", [list, sorted])
def test_a_shard_for_each_tensor(front, rng, kind, order):
    source, layer = filled(front.nn, rng, kind), empty(front.nn, kind)
    state = source.state_arrays()
    for shard in {}, *({name: state[name]} for name in order(state)), {}:
        load(front, layer, shard)
    assert front.same_bits(output(front, layer, kind), output(front, source, kind))


def test_a_new_layer_whose_keys_have_another_prefix(front, rng):
    source, layer = filled(front.nn, rng, "linear"), empty(front.nn, "linear")
    load(front, layer, {f"model.{name}": it for name, it in source.state_arrays().items()})
    with pytest.raises(ValueError, match="lacks its weight, scale; check the keys' prefix"):
        output(front, layer, "linear")
    layer.weight, layer.scale, layer.bias = source.weight, source.scale, source.bias
    assert front.same_bits(output(front, layer, "linear"), output(front, source, "linear"))


def test_loading_the_rest_of_a_model_leaves_a_layer_usable(front, rng):
    source, in_place = filled(front.nn, rng, "linear"), empty(front.nn, "linear")
    expected = output(front, source, "linear")
    for name in "weight", "scale", "bias":
        getattr(in_place, name).copy_(getattr(source, name), True)
    for layer in source, in_place:
        load(front, layer, {})
        assert front.same_bits(output(front, layer, "linear"), expected)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"zero_points": np.ones((2, 32), np.float16)}, "has zero_points, which its settings"),
        ({"scale": np.array(1, np.float16)}, r"scale \[\], but"),
        ({"layout_version": np.int32([1, 1])}, "layout_version is damaged"),
    ],
)
def test_from_state_dict_passes_nothing_over(front, change, said):
    with pytest.raises(ValueError, match=said):
        front.nn.W4A8Linear.from_state_dict(empty(front.nn, "linear").state_arrays() | change)
