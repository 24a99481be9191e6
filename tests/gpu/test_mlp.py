"""`mlp` and `moe` in every packing on the GPU."""

import itertools

import numpy as np
import pytest
from gpu_experts import GATES, Experts
from gpu_gemms import USUAL, Variant, each
from gpu_tensors import captured, on_two_streams, synchronize, torch

WITH_EXPERTS = [it for it in USUAL if "offsets" in it.packing.layouts]
# The steps around the GEMMs differ only in the type and the scales of their rows.
EACH_KIND_OF_ROWS = [
    Variant("int4_16bit", 128),
    Variant("int4_16bit", 128, dtype="float16"),
    Variant("int4_fp8", 128, dtype="float16"),
    Variant("fp8_block", 128),
]


@each(USUAL, ["dense", "offsets", "masked"])
def test_mlp_on_ragged_rows(rng, variant, layout):
    counts = [37] if layout == "dense" else [3, 0, 130, 1]
    experts = Experts(rng, variant, len(counts), 272, 400)
    assert experts.mlp_error(layout, counts) <= experts.bound


@each(WITH_EXPERTS)
@pytest.mark.parametrize(("count", "top_k"), [(1, 8), (128, 2), (205, 5)])
def test_moe_on_ragged_rows(rng, variant, count, top_k):
    experts = Experts(rng, variant, 9, 288, 160)
    tokens = experts.tokens(count, top_k, np.int64 if top_k == 2 else np.int32)
    assert experts.moe_error(tokens, experts.moe(tokens)) <= experts.bound


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("bias", [False, True])
def test_each_gate_on_short_and_long_rows(rng, variant, gate, bias):
    for rows, inner in (5, 48), (3, 18448), (600, 2064):
        experts = Experts(rng, variant, 1, 64, inner, bias, **GATES[gate])
        assert experts.mlp_error("dense", [rows]) <= experts.bound, inner


@each(EACH_KIND_OF_ROWS)
def test_a_float32_output(rng, variant):
    experts = Experts(rng, variant, 3, 272, 144)
    assert experts.mlp_error("offsets", [3, 0, 20], dtype=torch.float32) <= experts.bound
    tokens = experts.tokens(9, 4)
    out = experts.moe(tokens, torch.full_like(tokens[0], np.nan, dtype=torch.float32))
    assert experts.moe_error(tokens, out) <= experts.bound


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize("padding_id", [-1, 0])
def test_nan_in_a_servers_padding_tokens(rng, variant, padding_id):
    experts = Experts(rng, variant, 4, 144, 64)
    x, ids, weights = tokens = experts.tokens(24, 2)
    x[17:], ids[17:], weights[17:] = np.nan, padding_id, np.nan
    assert experts.moe_error([it[:17] for it in tokens], experts.moe(tokens)[:17]) <= experts.bound


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize("count", [3, 65])
def test_every_barrier_in_few_tokens(rng, variant, count):
    experts = Experts(rng, variant, 3, 528, 272)
    tokens = experts.tokens(count, 16)
    assert experts.moe_error(tokens, experts.moe(tokens)) <= experts.bound


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize(("count", "top_k"), [(4, 8), (200, 8), (4097, 16)])
def test_a_graph_replays_with_other_routing(rng, variant, count, top_k):
    experts = Experts(rng, variant, 20, 288, 64)
    tokens = experts.tokens(count, top_k)
    out = torch.empty_like(tokens[0])
    graph = captured(lambda: experts.moe(tokens, out.fill_(np.nan)))
    for _ in range(3):
        for tensor, new in zip(tokens, experts.tokens(count, top_k), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert torch.equal(out, experts.moe(tokens))
    assert experts.moe_error(tokens, out) <= experts.bound


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize("count", [1, 8, 200])
def test_layers_that_feed_each_other_through_one_workspace(rng, variant, count):
    """Each launch may start before the last has ended, on memory that holds other routing."""
    experts = Experts(rng, variant, 16, 512, 128, limit=2.0)
    steps = [experts.tokens(count, 8) for _ in range(7)]
    workspace = steps[0][0].new_empty(8 << 20)

    def chain(pause):
        for step, following in itertools.pairwise(steps):
            experts.moe(step, following[0], workspace=workspace)
            pause()

    chain(synchronize)
    one_by_one = steps[-1][0].clone()
    graph = captured(lambda: chain(lambda: None))
    for _ in range(5):
        for x, *_ in steps[1:]:
            x.fill_(np.nan)
        graph.replay()
        assert torch.equal(steps[-1][0], one_by_one)


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize("count", [2, 40])
def test_the_same_bits_on_two_streams(rng, variant, count):
    experts = Experts(rng, variant, 16, 512, 128)
    tokens = experts.tokens(count, 8)
    outs = tokens[0].new_full((50, count, 512), np.nan)
    on_two_streams(lambda out=out: experts.moe(tokens, out) for out in outs)
    assert (outs == outs[0]).all()


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize("count", [2, 40, 600])
def test_graphs_replay_other_routing_on_two_streams(rng, variant, count):
    experts = Experts(rng, variant, 16, 512, 128)
    calls = [(experts.tokens(count, 8), experts.x(count)) for _ in range(2)]
    graphs = [captured(lambda call=call: experts.moe(*call)) for call in calls]
    for tokens, out in calls:
        out.fill_(np.nan)
        for tensor, new in zip(tokens, experts.tokens(count, 8), strict=True):
            tensor.copy_(new)
    on_two_streams(graph.replay for graph in graphs * 10)
    for tokens, out in calls:
        assert torch.equal(out, experts.moe(tokens))
        assert experts.moe_error(tokens, out) <= experts.bound
