"""A model's shapes against the headers of its safetensors files."""

import numpy as np
import pytest
from command_line import TINY_MODEL, run, write_json
from safetensors.numpy import save_file

LAYER = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}
NOT_DECODER = ("model.visual.blocks.0.attn.qkv", "model.layers.2.eh_proj", "lm_head")
AWQ = {"quant_method": "awq", "group_size": 32}


def plain(name, n, k):
    return {f"{name}.weight": np.zeros((n, k), np.float16)}


def transposed(name, n, k):
    return plain(name, k, n)


def awq(name, n, k):
    return {
        f"{name}.qweight": np.zeros((k, n // 8), np.int32),
        f"{name}.qzeros": np.zeros((k // 32, n // 8), np.int32),
        f"{name}.scales": np.ones((k // 32, n), np.float16),
    }


@pytest.fixture
def notices(tmp_path):
    def of(layer=LAYER, store=plain, **fields):
        tensors = {}
        for name, shape in layer.items():
            tensors |= store(f"model.layers.0.{name}", *shape)
        for name in NOT_DECODER:
            tensors |= plain(name, 48, 80)
        save_file(tensors, tmp_path / "model.safetensors")
        config = TINY_MODEL | {"model_type": "novel", "num_hidden_layers": 2} | fields
        write_json(tmp_path / "config.json", config)
        status, out, err = run("shapes", "--model", tmp_path)
        assert status == 0 and "qkv_proj" in out
        return err

    return of


@pytest.mark.parametrize("store", [plain, transposed, awq])
def test_matching_headers_end_the_guess(notices, store):
    assert notices(store=store, quantization_config=AWQ) == ""


@pytest.mark.parametrize("store", [plain, awq])
def test_a_wrong_shape_is_named_even_in_a_checked_family(notices, store):
    gated = LAYER | {"self_attn.q_proj": (176, 64)}
    err = notices(gated, store, model_type="llama", quantization_config=AWQ)
    assert "q_proj [176,64] is not listed" in err and "mlp" not in err


def test_a_missing_and_an_unlisted_layer_are_named(notices):
    assert "down_proj [64,128] is not stored" in notices(intermediate_size=128)
    err = notices(LAYER | {"mixer.in\x1bproj": (208, 64)})
    assert "mixer" in err and "[208,64] is not listed" in err and "\x1b" not in err


def test_a_gate_that_the_config_does_not_show_is_found(notices):
    assert "[96,64] is not listed" in notices(hidden_act="relu")


def test_a_cut_off_file_leaves_the_guess(notices, tmp_path):
    notices()
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    status, _, err = run("shapes", "--model", tmp_path)
    assert status == 0 and "not checked" in err and "cut off" in err and "are a guess" in err
