"""`paddle-tune tune`, and the plan that it shares with `verify` and `ensure_tuned`."""

import json
from pathlib import Path

import numpy as np
import pytest
from command_line import TINY_MODEL, refusal, run, write_json

import paddle_tune
from paddle_tune import _core
from paddle_tune.runtime.misses import MissList
from paddle_tune.store import config_file
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning import plan
from paddle_tune.tuning.op import Shape

FILE, QUICKLY = config_file.DEFAULT_PATH, ("--device", "cpu", "--m", 2)
MOE = TINY_MODEL | {"hidden_size": 128, "num_experts": 4, "moe_intermediate_size": 128}
AWQ = {"quant_method": "awq", "group_size": 64}
GPTQ_8 = {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ_OPS = "int4_16bit.g64.zeros int4_16bit_grouped.g64.zeros.e4"

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def model(quantization=None, **more):
    return write_json(Path("config.json"), MOE | {"quantization_config": quantization} | more)


def planned(*words):
    status, out, err = run("tune", *words, "--device", "gpu", "--dry-run")
    assert status == 0, err
    return {(op, int(n), int(k)) for op, n, k, *_ in map(str.split, out.splitlines()[1:])}


def verify(*words):
    return json.loads(
        run("verify", FILE, "--model", ".", *words, *QUICKLY, "--no-run", "--json").out
    )


def held():
    return {entry.key for entry in config_file.read(FILE).entries()}


@pytest.mark.parametrize(
    ("quantization", "flags", "ops"),
    [
        (AWQ, "", f"{AWQ_OPS} int4_16bit_grouped_masked.g64.zeros.e4"),
        (AWQ, "--for vllm", AWQ_OPS),
        (AWQ, "--quantization wint8", AWQ_OPS),
        (
            AWQ,
            "--for vllm --input-format fp8",
            "scaled_gemm_f8_i4_f16.g64.zeros fp8int4_grouped.g64.zeros.e4",
        ),
        (AWQ, "--layout dense --weight-format nvfp4", "nvfp4_16bit"),
        (GPTQ_8, "--for transformers", "int8_16bit.g128 int8_16bit_grouped.g128.e4"),
        ({"quant_method": "mxfp4"}, "--for vllm --ep 2", "mxfp4_16bit_grouped.e2"),
        ({"quant_method": "w4afp8"}, "--for fastdeploy", "fp8_gemm fp8int4_grouped.g128.e4"),
        (FP8, "--for vllm", "fp8_gemm fp8_grouped_offsets.e4"),
        (
            FP8,
            "--for fastdeploy --ep 2",
            "fp8_gemm fp8_grouped_contiguous.e2 fp8_grouped_masked.e2",
        ),
        (None, "--for vllm", "int4_16bit.g128 int4_16bit_grouped.g128.e4"),
        (None, "--layout offsets --weight-format fp8", "fp8_channel_grouped.e4"),
        (None, "--quantization wint4", "int4_16bit int4_16bit.g128 int4_16bit_grouped.e4"),
        (
            None,
            "--quantization wint8 --ep 2",
            "int8_16bit int8_16bit.g128 int8_16bit_grouped.e2 int8_16bit_grouped_masked.e2",
        ),
        (None, "--quantization w4afp8", "fp8_gemm fp8int4_grouped.g128.e4"),
    ],
)
def test_the_ops_follow_from_the_checkpoint_and_the_server(quantization, flags, ops):
    assert {op for op, _, _ in planned(model(quantization), *flags.split())} == set(ops.split())


def test_only_transformers_needs_the_projections_apart():
    def widths(*flags):
        return {n for _, n, _ in planned(model(AWQ), "--layout", "dense", *flags)}

    assert widths("--for", "vllm") == {256, 128}
    assert widths("--for", "transformers") == widths() == {256, 128, 64}


def test_sizes_take_any_format():
    sizes = "--n", 32, "--k", 64, "--weight-format", "int8", "--groupsize", -1
    assert planned(*sizes) == {("int8_16bit", 32, 64)}
    assert planned(*sizes, "--experts", 3, "--layout", "masked") == {
        ("int8_16bit_grouped_masked.e3", 32, 64)
    }


@pytest.mark.parametrize(
    ("quantization", "words", "cause"),
    [
        (None, "", "name a model"),
        (None, ". --model .", "once"),
        (None, "Qwen/Qwen3-8B-AWQ", "`hf download Qwen/Qwen3-8B-AWQ`"),
        (None, "model.bin", "name the folder"),
        (None, "tokenizer.json", "name the model's folder"),
        (None, "--m 1 .", "put the path before --m"),
        (AWQ, ". --output .", "is a folder; name a file"),
        (AWQ, ". --quantization paddle_tune", "needs no such flag"),
        (None, ". --for fastdeploy", "--quantization"),
        (None, ". --for vllm --quantization wint4", "FastDeploy's setting"),
        (None, ". --quantization wint4 --groupsize 32", "decides the formats"),
        (None, ". --for transformers --tp 2", "not split"),
        (None, ". --weight-format int8 --groupsize 32", "128"),
        (None, ". --groupsize 99999999999999999999", "groupsize"),
        (None, "--n 16 --k 16 --for vllm", "give MODEL"),
        (None, "--n 16 --k 16 --layout contiguous", "no contiguous layout"),
        (None, "--from-misses f --weight-format int8", "drop --weight-format"),
        (GPTQ_8, ". --input-format fp8", "with weight_format='int8' must be '16bit'"),
        (GPTQ_8 | {"bits": 3}, ".", "no layer to tune"),
    ],
)
def test_bad_input_is_one_line(quantization, words, cause):
    model(quantization)
    Path("model.bin").touch()
    write_json(Path("tokenizer.json"), {})
    assert cause in refusal("tune", *words.split())


def test_a_tilde_that_the_shell_left_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    model(AWQ)
    flags = "--for", "vllm", "--layout", "dense", *QUICKLY
    assert run("tune", "~/config.json", f"--output=~/{FILE}", *flags).status == 0
    assert run("verify", f"~/{FILE}", "--model=~", "--no-run", *flags).status == 0
    options = {"server": "vllm", "layouts": ["dense"], "device": "cpu", "m": [2]}
    assert paddle_tune.ensure_tuned("~", output=f"~/{FILE}", **options).already_tuned == len(held())


def test_verify_takes_the_file_that_tune_writes_and_no_folder():
    assert FILE in refusal("verify", "--model", model(AWQ))
    assert "a model as --model" in refusal("verify", ".")


def test_a_model_is_tuned_verified_and_served_with_no_miss(rng, monkeypatch):
    status, out, err = run("tune", model(AWQ | {"zero_point": False}), *QUICKLY)
    assert status == 0, err
    *_, gain, verified, export = out.splitlines()
    assert gain.startswith("speed-up over untuned: ")
    assert verified.endswith(f"{len(held())} by their output")
    assert run("tune", ".", *QUICKLY).out == out  # From the log, with nothing left to tune.

    monkeypatch.setenv(*export.removeprefix("export ").split("="))
    paddle_tune.runtime.refresh()
    for n in 64, 128, 256:
        weight = rng.standard_normal((128, n), np.float32), "int4_16bit", 64, "absmax"
        codes, scale, group_scales, _ = _core.OPS["quantize_weight"].apply(weight, np.empty)
        x, out = np.ones((2, 128), np.float16), np.empty((2, n), np.float16)
        _core.quantized_gemm(
            x, codes, scale, group_scales, out=out, packing=weight[1], groupsize=64
        )
    assert (paddle_tune.stats()["hits"], paddle_tune.stats()["misses"]) == (3, 0)


def test_verify_and_ensure_tuned_share_the_plan():
    paddle_tune.ensure_tuned(model(AWQ), server="vllm", device="cpu", m=[2])
    assert {(key.op, key.n, key.k) for key in held()} == planned(".", "--for", "vllm")
    assert verify("--for", "vllm", "--strict")["ok"]
    for other in [], ["--for", "transformers"], ["--for", "vllm", "--input-format", "fp8"]:
        assert not verify(*other)["ok"]
    paddle_tune.ensure_tuned(".", device="cpu", m=[2])
    (summary,) = verify("--strict")["devices"]
    assert (summary["missing"], summary["required"]) == ([], len(held()))
    assert "--for" in refusal("verify", FILE, "--model", ".", "--for", "vllm", "--mxfp4")


def test_entries_for_fp8_input_do_not_pass_in_silence_for_a_16_bit_checkpoint():
    assert run("fp8int4", "--model", model(AWQ), *QUICKLY).status == 0
    (warning,) = verify()["warnings"]
    assert "only with input_format fp8" in warning["message"]
    assert not verify("--for", "vllm")["ok"]
    assert verify("--for", "vllm", "--input-format", "fp8", "--strict")["ok"]


def test_a_bad_entry_in_the_file_withholds_the_line_that_turns_it_on():
    cpu = _core.device_info(_core.CPU)["name"]
    bad = config_file.Entry(TuningKey("int8_16bit", 1, 16, 16), cpu, "kernel=nonesuch")
    config_file.Writer(FILE).save([bad])
    status, out, err = run("tune", "--n", 16, "--k", 32, *QUICKLY)
    assert (status, "export" in out, "nonesuch" in err) == (1, False, True)


def test_a_missed_layer_gets_its_whole_ladder():
    missed = [TuningKey("nvfp4_16bit", 320, 16, 32), TuningKey("matmul.float16", 3, 5, 7)]
    MissList("misses").add((key.text, "A") for key in missed)
    out = run("tune", "--from-misses", "misses", "--device", "gpu", "--dry-run").out
    assert ("1 to 32768" in out, "1 to 16384" in out) == (True, True)
    assert run("tune", "--from-misses", "misses", "--device", "cpu").status == 0
    ladder = plan.keys_of([Shape(key.op, key.n, key.k) for key in missed], on_cpu=True)
    assert held() == {*missed, *ladder}
    assert len(ladder) == 24
    assert run("report", FILE, "--output", "page.html").status == 0
    assert "nvfp4_16bit" in Path("page.html").read_text()


def test_pretuned_ops_are_required_beside_the_plan():
    def missing(*flags):
        out = run("verify", FILE, "--model", ".", *flags, *both, "--no-run", "--json").out
        (summary,) = json.loads(out)["devices"]
        return summary["missing"]

    config, both = model(AWQ), ("--device", "cpu", "--m", 1, 2)
    assert run("tune", config, *both).status == 0
    assert run("pretune", "--model", config, *QUICKLY).status == 0
    before, reported = held(), missing()
    assert reported
    assert missing("--for", "vllm") == []
    assert run("pretune", "--model", config, *both).status == 0
    assert set(reported) == {key.text for key in held() - before}
    assert missing() == []
