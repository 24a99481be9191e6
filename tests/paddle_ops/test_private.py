"""Each private part of Paddle that ops/_private.py uses still does what we need.

test_every_op.py compares the direct call with Paddle's dispatch, and test_fp8_block.py reads
strided scales in place and saves programs that write in place. tests/front_ends loads and casts
layers through their parents.
"""

import re

import pytest
from command_line import ROOT
from paddle_tensors import array, paddle, same_bits, tensors
from reference import random_block_lhs, random_block_rhs

from paddle_tune import ops
from paddle_tune.ops import _private

M, N, K = 8, 32, 128
VIEWS = {
    "index": lambda it: it[1],
    "slice": lambda it: it.reshape([2 * M, N])[M:],
    "step": lambda it: it[::2][0],
    "unbind": lambda it: it.unbind()[1],
    "split": lambda it: it.flatten(0, 1).split(2)[1],
    "sections": lambda it: it.flatten(0, 1).split([M, M])[1],
    "chunk": lambda it: it.flatten(0, 1).chunk(2)[0],
    "squeeze": lambda it: it[:1].squeeze(0),
    "reshape": lambda it: it[1].reshape([M, N]),
    "detach": lambda it: it[1].detach(),
}


def test_no_other_file_uses_a_private_part():
    private = re.compile(r"paddle\.(_|base\b|static\.pir_io)|f_back|get_defining_op")
    package = ROOT / "paddle_tune"
    users = [it for it in package.rglob("*.py") if private.search(it.read_text())]
    assert sorted(users) == [package / "ops/_private.py"]


def test_a_layer_under_construction_finds_the_nearest_one_that_makes_it():
    class Nested(paddle.nn.Layer):
        def __init__(self, depth):
            super().__init__()
            self.builder = _private.builder_of(self)
            self.child = Nested(depth - 1) if depth else None

    top = Nested(2)
    assert top.builder is None
    assert top.child.builder() is top and top.child.child.builder() is top.child


def filling(rng, view):
    operands = tensors(*random_block_lhs(rng, M, K), *random_block_rhs(rng, N, K))

    def fill(operands):
        buffer = paddle.zeros([2, M, N], "bfloat16")
        ops.fp8_gemm(operands[:2], operands[2:], view(buffer))
        return buffer

    return fill, list(operands)


@pytest.mark.parametrize("view", VIEWS)
def test_a_static_program_refuses_an_out_that_is_a_view(rng, view):
    fill, operands = filling(rng, VIEWS[view])
    with pytest.raises(ValueError, match="out shares its memory with a view"):
        paddle.jit.to_static(fill, full_graph=True, backend=None)(operands)


def test_so_does_translated_bytecode(rng):
    from paddle.jit.sot.utils import min_graph_size_guard

    fill, operands = filling(rng, VIEWS["unbind"])
    assert array(fill(operands))[1].all()
    with min_graph_size_guard(0), pytest.raises(Exception, match="shares its memory with a view"):
        paddle.jit.to_static(fill, full_graph=False, backend=None)(operands)


def test_a_view_that_was_taken_before_the_write_is_refused(rng):
    def fill(operands):
        out = paddle.zeros([M, N], "bfloat16")
        row = out[0]
        ops.fp8_gemm(operands[:2], operands[2:], out)
        return row

    with pytest.raises(ValueError, match="through slice"):
        paddle.jit.to_static(fill, full_graph=True, backend=None)(filling(rng, None)[1])


def test_a_view_from_outside_the_program_is_written(rng):
    def gemm(operands, out):
        ops.fp8_gemm(operands[:2], operands[2:], out)

    fill, operands = filling(rng, VIEWS["index"])
    buffer = paddle.zeros([2, M, N], "bfloat16")
    paddle.jit.to_static(gemm, full_graph=True, backend=None)(operands, buffer[1])
    assert same_bits(buffer, fill(operands))


def test_a_sublayer_sees_the_state_dict_of_its_parents_load():
    class Layer(_private.HookedLayer):
        def _load(self, state_dict, prefix):
            seen.append((state_dict, prefix))
            return set()

    seen, state, model = [], {"0.0.stray": paddle.ones([1])}, paddle.nn.Sequential(Layer())
    model = paddle.nn.Sequential(model)
    model.state_dict()
    model.set_state_dict(state)
    assert seen == [(state, "0.0.")]


def test_a_static_transpose_is_seen_through():
    seen = []

    def transpose(b):
        seen.extend([_private.transposed_from(b.T).is_same(b), _private.transposed_from(b + 1)])
        return b

    paddle.jit.to_static(transpose, full_graph=True, backend=None)(paddle.ones([2, 3]))
    assert seen == [True, None]
