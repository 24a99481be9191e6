"""The layers as torch modules: made, saved, moved and compiled."""

import copy

import numpy as np
import pytest
import reference
from frameworks import Torch
from layer_kinds import HIDDEN, empty, every_kind, filled, inputs_for

torch = pytest.importorskip("torch")
front = Torch()
nn = front.nn


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize(("groupsize", "bias"), [(-1, True), (128, False)])
def test_from_linear_matches_the_quantised_product(rng, dtype, groupsize, bias):
    linear = torch.nn.Linear(192, 32, bias=bias, dtype=getattr(torch, dtype))
    x = rng.normal(size=(2, 5, 192)).astype(reference.DTYPES[dtype])
    out = nn.W4A8Linear.from_linear(linear, groupsize)(front.tensor(x))
    x_fp8, x_scale = reference.quantize_fp8(x)
    expected = reference.fp8int4_gemm(
        x_fp8,
        *reference.quantize_int4(front.array(linear.weight).T, groupsize),
        bias=front.array(linear.bias) if bias else None,
        x_scale=x_scale,
        groupsize=groupsize,
    )
    assert front.array(out).dtype == x.dtype
    assert reference.relative_error(front.array(out), expected) < reference.ERROR_BOUND["bfloat16"]


def test_from_linear_takes_the_method():
    linear = torch.nn.Linear(64, 32)
    layer = nn.W4A8Linear.from_linear(linear, 32, method="mse")
    expected = front.ops.quantize_int4(linear.weight.T, 32, method="mse")
    assert all(map(torch.equal, (layer.weight, layer.scale), expected))


def test_from_something_else():
    with pytest.raises(TypeError, match="torch.nn.Linear, not ReLU"):
        nn.W4A8Linear.from_linear(torch.nn.ReLU())


@every_kind
def test_every_way_to_restore_a_layer(rng, tmp_path, kind):
    layer, inputs = filled(nn, rng, kind), front.tensors(*inputs_for(rng, kind))
    torch.save(torch.nn.ModuleList([layer]).state_dict(), tmp_path / "state")
    stored = torch.load(tmp_path / "state", weights_only=True)
    with torch.device("meta"):
        assigned, emptied = (torch.nn.ModuleList([empty(nn, kind)]) for _ in range(2))
    assert all(it.is_meta for it in assigned.buffers())
    assigned.load_state_dict(stored, assign=True)
    emptied.to_empty(device="cpu").load_state_dict(stored)
    remade = type(layer).from_state_dict(layer.state_dict())
    expected = layer(*inputs)
    assert expected.isfinite().all() and expected.any()
    for restored in assigned[0], emptied[0], remade, copy.deepcopy(layer):
        assert torch.equal(restored(*inputs), expected)


@every_kind
def test_a_cast_changes_nothing_and_a_move_moves(rng, kind):
    model = torch.nn.ModuleList([filled(nn, rng, kind)])
    before = model[0].state_arrays()
    after = model.half().to(torch.bfloat16).type(torch.float64)[0].state_arrays()
    assert all(front.same_bits(after[name], before[name]) for name in before)
    dtypes = [it.dtype for it in model.buffers()]
    model.to("meta", torch.float16)
    assert [(it.dtype, it.is_meta) for it in model.buffers()] == [(it, True) for it in dtypes]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"layout_version": torch.tensor([3], dtype=torch.int32)}, "layout 3.*upgrade"),
        ({"settings": empty(nn, "moe_fp8").settings}, "from_state_dict"),
        ({"down_scale": torch.zeros(2, 1, HIDDEN).bfloat16()}, "0.down_scale is bfloat16, but"),
        ({"down_scale": np.zeros((2, 1, HIDDEN), np.uint16)}, "0.down_scale is uint16"),
    ],
)
def test_a_bad_state_dict_is_refused_before_anything_loads(rng, change, said):
    state, model = filled(nn, rng, "moe").state_dict() | change, torch.nn.ModuleList()
    model.append(empty(nn, "moe"))
    with pytest.raises(ValueError, match=said):
        model.load_state_dict({f"0.{name}": it for name, it in state.items()})
    assert not model[0].gate_up_weight.any()


@every_kind
def test_one_compiled_graph_serves_every_m(rng, kind):
    torch.compiler.reset()
    layer = filled(nn, rng, kind)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 9, 70:
        inputs = front.tensors(*inputs_for(rng, kind, tokens))
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert torch.equal(compiled(*inputs), layer(*inputs))
