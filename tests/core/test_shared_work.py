"""Quantisers and packers, on stacks large enough for the pool. ThreadSanitizer runs these too."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from expert_calls import on_host
from packings import Variant, Weight, dequantize, pack, unpack

from paddle_tune import _core

STACK = EXPERTS, N, K = 12, 160, 256


def floats(rng):
    return [rng.standard_normal(STACK, np.float32)]


def integers(rng):
    return [rng.integers(-8, 8, STACK, np.int8)]


CALLS = {
    "quantize_int4": (floats, "float16", 64),
    "quantize_int4_mse": (floats, "float16", 64),
    "quantize_fp8": (floats, 128),
    "quantize_fp8_blocks": (floats,),
    "swiglu_fp8": (floats, -1, 1.702, 2.0, 1.0),
    "quantize_weight": (floats, "int4_16bit", 64, "mse"),
    "pack_int4": (integers,),
    "unpack_int4": (integers,),
    "pack_mxfp4": (lambda rng: reference.random_mxfp4(rng, *STACK), False),
}


def test_every_op_without_a_config_is_here():
    plain = {name for name, op in _core.OPS.items() if not op.looks_up_configs}
    others = "round_int4", "round_weight", "pack_weight", "unpack_weight", "dequantize_weight"
    assert plain == {*CALLS, *others, "pack_codes", "pack_scales"}


@pytest.mark.parametrize("op", CALLS)
def test_threads_that_share_a_stack_get_what_each_expert_gives(rng, op):
    make, *attributes = CALLS[op]
    tensors = make(rng)
    alone = [on_host(op, *expert, *attributes) for expert in zip(*tensors, strict=True)]
    expected = [np.stack(parts).tobytes() for parts in zip(*alone, strict=True)]
    with ThreadPoolExecutor(3) as pool:
        for outputs in pool.map(lambda _: on_host(op, *tensors, *attributes), range(6)):
            assert [it.tobytes() for it in outputs] == expected


def test_threads_that_pack_and_unpack_a_stack_get_its_values(rng):
    variant = Variant("int4_16bit", 64, True)
    w = Weight(rng, variant, (EXPERTS, K, N))

    def round_trip(_):
        return dequantize(variant, pack(variant, *unpack(variant, w.packed)))

    with ThreadPoolExecutor(3) as pool:
        assert all((it == w.values).all() for it in pool.map(round_trip, range(6)))


def test_threads_that_round_a_weight_get_what_each_strip_gives(rng):
    weight, scale = rng.integers(-128, 128, (8 * 32, K), np.int8), rng.random((2, 16 * 32), "f4")
    strips = zip(np.split(weight, 32), np.split(scale, 32, axis=1), strict=True)
    alone = zip(*(on_host("round_int4", it, own.copy()) for it, own in strips), strict=True)
    expected = [
        np.concatenate(it, axis).tobytes() for it, axis in zip(alone, (0, 1, 0), strict=True)
    ]
    with ThreadPoolExecutor(3) as pool:
        for outputs in pool.map(lambda _: on_host("round_int4", weight, scale), range(6)):
            assert [it.tobytes() for it in outputs] == expected


@pytest.mark.parametrize("op", ["quantize_int4", "quantize_int4_mse", "quantize_fp8_blocks"])
def test_a_refusal_on_all_the_threads_at_once_reaches_each_caller(op):
    def refused(_):
        with pytest.raises(ValueError, match="NaN"):
            on_host(op, np.full(STACK, np.nan, np.float32), *CALLS[op][1:])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(refused, range(6)))
