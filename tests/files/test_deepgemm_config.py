import json
from collections import Counter

import pytest
from command_line import TINY_MODEL, refusal, run, write_json

MOE = {"moe_num_experts": 16, "moe_intermediate_size": 160, "moe_layer_start_index": 1}


@pytest.fixture
def generate(tmp_path):
    def generate(fields, *flags):
        model, output = write_json(tmp_path / "config.json", TINY_MODEL | fields), tmp_path / "out"
        assert run("deepgemm-config", "--model", model, "--output", output, *flags).status == 0
        return [json.loads(line) for line in output.read_text().splitlines()]

    return generate


def counts(kernels):
    return Counter(
        (it["N"], it["K"], it["IS_GROUPED_CONTIGUOUS"], it["IS_GROUPED_MASKED"]) for it in kernels
    )


def test_sections_and_their_sizes(generate):
    kernels = generate(MOE, "--tensor-parallel-size", 2, "--expert_parallel_size", 4)
    dense = [(64, 64), (64, 32), (96, 64), (64, 48)]
    assert list(counts(kernels).items()) == [
        *(((*pair, False, False), 1096) for pair in dense),
        *(((*pair, True, False), 376) for pair in [(160, 64), (64, 80)]),
        *(((*pair, False, True), 1096) for pair in [(320, 64), (64, 160)]),
    ]
    assert {it["MOE_NUM_EXPERTS"] for it in kernels} == {16}


def test_the_order_of_keys_and_loops(generate):
    kernels = generate({"head_dim": 32})
    assert json.dumps(kernels[0]) == (
        '{"N": 256, "K": 64, "BLOCK_M": 64, "BLOCK_N": 16, "SWIZZLE_D_MODE": 32, '
        '"BLOCK_N_PADDING": 0, "NUM_STAGES": 8, "NUM_TMA_MULTICAST": 1, '
        '"IS_TMA_MULTICAST_ON_A": true, "IS_GROUPED_CONTIGUOUS": false, '
        '"IS_GROUPED_MASKED": false, "MOE_NUM_EXPERTS": 0}'
    )
    multicasts = [(it["NUM_TMA_MULTICAST"], it["IS_TMA_MULTICAST_ON_A"]) for it in kernels[:4]]
    assert multicasts == [(1, True), (1, False), (2, True), (2, False)]
    tiles = [(it["BLOCK_M"], it["BLOCK_N"], -it["NUM_STAGES"]) for it in kernels]
    assert tiles == sorted(tiles)
    swizzles = {it["BLOCK_N"]: it["SWIZZLE_D_MODE"] for it in kernels}
    assert [swizzles[n] for n in (24, 48, 96, 128)] == [0, 32, 64, 128]


def test_a_rerun_replaces_the_file_and_only_ep_1_drops_masked(generate):
    assert len(generate(MOE)) - len(generate(MOE, "--ep", 1)) == 2 * 1096


@pytest.mark.parametrize(
    ("declared", "flag", "width"), [(1, None, 160), (1, "False", 0), (0, None, 0), (0, "true", 320)]
)
def test_shared_experts(generate, declared, flag, width):
    flags = ["--has-shared-experts", flag] if flag else []
    kernels = generate(MOE | {"moe_num_shared_experts": declared}, *flags)
    dense = [(n, k) for n, k, *grouped in counts(kernels) if not any(grouped)]
    assert dense[4:] == ([(2 * width, 64), (64, width)] if width else [])


def test_the_model_is_never_overwritten(tmp_path):
    config = write_json(tmp_path / "config.json", TINY_MODEL)
    assert "also an input" in refusal("deepgemm-config", "--model", tmp_path, "--output", config)
