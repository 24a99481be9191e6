"""Checkpoints and settings that vLLM loads through the plugin, and those that it refuses."""

import json
import os
from functools import partial

import checkpoint_files as files
import numpy as np
import pytest

pytest.importorskip("vllm")

import torch
import vllm
from command_line import ROOT
from loaded_models import ATTENTION, DEVICE, FP8, MLP, SIXTEEN_BIT, configure, find, inputs
from reference import relative_error
from served_models import EXPERTS, HIDDEN, WIDTH, TinyModel
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.model_loader import DefaultModelLoader

import paddle_tune
from paddle_tune import _core
from paddle_tune.vllm import source

pytestmark = pytest.mark.usefixtures("one_rank", "models_inspected_here")

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
WRITERS = {
    "gptq": (files.gptq, SIXTEEN_BIT),
    "gptq_int8": (partial(files.gptq, bits=8), SIXTEEN_BIT),
    "awq": (files.awq, SIXTEEN_BIT),
    "auto_round": (files.auto_round, SIXTEEN_BIT),
    "compressed_tensors": (partial(files.compressed_tensors, asymmetric=True), SIXTEEN_BIT),
    "mxfp4": (files.mxfp4, SIXTEEN_BIT),
    "nvfp4": (files.nvfp4, SIXTEEN_BIT),
    "modelopt_nvfp4": (partial(files.nvfp4, modelopt=True), SIXTEEN_BIT),
    "modelopt_w4a8": (files.modelopt, FP8),
    "w4afp8": (files.w4afp8, FP8),
    "fp8": (files.fp8, FP8),
    "fp8_per_tensor": (partial(files.fp8, per_tensor=True), FP8),
    "fp8_block": (files.fp8_block, FP8),
}


def card(compute_capability):
    sizes = dict.fromkeys(("shared_bytes_per_block", "shared_bytes_per_processor"), 160_000)
    return (
        _core.device_info(-1) | sizes | {"name": "card", "compute_capability": compute_capability}
    )


def multiplied(layer, x):
    assert type(layer.quant_method).__name__ == "PaddleTuneLinearMethod"
    return layer.quant_method.apply(layer, x, layer.bias).double().cpu().numpy()


def check_attention(tiny, ranks, bound, dtype=torch.bfloat16):
    x, exact = inputs(dtype=dtype)
    tp, weights = len(ranks), tiny.weights
    wanted = {
        it: exact @ weights[f"{ATTENTION}.{it}.weight"].T + weights.get(f"{ATTENTION}.{it}.bias", 0)
        for it in PROJECTIONS
    }
    summed = 0
    for rank, model in enumerate(ranks):
        ways = [tp, *[min(tp, tiny.config["num_key_value_heads"])] * 2]
        own = [np.hsplit(wanted[it], n)[rank * n // tp] for it, n in zip(PROJECTIONS, ways)]  # noqa: B905
        got = multiplied(find(model, f"{ATTENTION}.qkv_proj"), x)
        assert relative_error(got, np.hstack(own)) < bound
        summed += multiplied(find(model, f"{ATTENTION}.o_proj"), x.chunk(tp, 1)[rank].contiguous())
    assert relative_error(summed, wanted["o_proj"]) < bound


def check_experts(ranks, expert, bound):
    x, exact = inputs()
    rng = np.random.default_rng(1)
    ids = np.array([rng.permutation(EXPERTS)[:2] for _ in exact], np.int32)
    weights = rng.random(ids.shape, np.float32)
    wanted = [
        sum(w * expert(e, row) for e, w in zip(es, ws, strict=True))
        for row, es, ws in zip(exact, ids, weights, strict=True)
    ]
    x[-1], ids[-1] = torch.nan, -1  # A padding row.
    routing = [torch.from_numpy(it).to(DEVICE) for it in (weights, ids)]
    layers = [find(it, f"{MLP}.experts") for it in ranks]
    assert {type(it.quant_method).__name__ for it in layers} == {"PaddleTuneMoEMethod"}
    got = sum(it.forward_modular(x, *routing).double().cpu().numpy() for it in layers)
    assert relative_error(got[:-1], np.array(wanted[:-1])) < 2 * bound


def swiglu_expert(tiny, index, x):
    gate, up, down = (
        tiny.weights[f"{MLP}.experts.{index}.{it}_proj.weight"] for it in ("gate", "up", "down")
    )
    return down @ (gate @ x * (1 + np.tanh(gate @ x / 2)) / 2 * (up @ x))


@pytest.mark.parametrize("name", WRITERS)
def test_two_ranks_hold_the_stored_model(name, load, tmp_path, log):
    writer, bound = WRITERS[name]
    tiny = TinyModel("qwen3_moe", writer, attention=files.fp8_block if name == "w4afp8" else None)
    ranks = [load(tiny.save(tmp_path), tp=2, rank=it) for it in range(2)]
    check_attention(tiny, ranks, bound)
    check_experts(ranks, partial(swiglu_expert, tiny), bound)
    assert "serves model.layers.*.mlp.experts" in log.text
    assert "nothing replaced" not in log.text


def test_expert_parallelism(load, tmp_path):
    tiny = TinyModel("qwen3_moe", files.awq)
    folder = tiny.save(tmp_path)
    ranks = [load(folder, tp=2, rank=it, enable_expert_parallel=True) for it in range(2)]
    assert find(ranks[1], f"{MLP}.experts").paddle_tune.num_experts == EXPERTS // 2
    check_experts(ranks, partial(swiglu_expert, tiny), SIXTEEN_BIT)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_biases_and_shared_heads_in_float16(family, load, tmp_path):
    tiny = TinyModel(family, files.gptq, kv_heads=1)
    ranks = [load(tiny.save(tmp_path), tp=2, rank=it, dtype="float16") for it in range(2)]
    check_attention(tiny, ranks, 1e-3, torch.float16)


def test_layers_that_are_stored_fused(load, tmp_path):
    tiny = TinyModel("phi3", files.gptq)
    x, exact = inputs()
    layer = find(load(tiny.save(tmp_path), tp=2, rank=1), f"{MLP}.gate_up_proj")
    # One model of vLLM's cuts gate and up apart, and another cuts the whole and gathers it again.
    whole = exact @ tiny.weights[f"{MLP}.gate_up_proj.weight"].T
    wanted = [np.hsplit(it, 2)[1] for it in np.hsplit(whole, len(layer.output_partition_sizes))]
    assert relative_error(multiplied(layer, x), np.hstack(wanted)) < SIXTEEN_BIT


@pytest.mark.parametrize("whole_experts", [False, True])
def test_gpt_oss(whole_experts, load, tmp_path):
    tiny = TinyModel("gpt_oss", None, plain=PROJECTIONS)

    def expert(index, x):
        w = {name.rpartition(".")[2]: it[index] for name, it in tiny.weights.items()}
        both = w["gate_up_proj"] @ x + w["gate_up_proj_bias"]
        gate, up = both[::2].clip(max=7), both[1::2].clip(-7, 7)
        return (
            w["down_proj"] @ (gate / (1 + np.exp(-1.702 * gate)) * (up + 1)) + w["down_proj_bias"]
        )

    flags = {"tp": 2, "enable_expert_parallel": whole_experts}
    ranks = [load(tiny.save(tmp_path), rank=it, **flags) for it in range(2)]
    check_experts(ranks, expert, SIXTEEN_BIT)


@pytest.mark.parametrize(("writer", "bound"), [WRITERS["awq"], WRITERS["fp8_block"]])
def test_latent_attention_and_shared_experts(writer, bound, load, tmp_path, log):
    if DEVICE == "cpu" and vllm.__version__.startswith("0.26."):
        pytest.skip("this vLLM has no latent attention on a CPU")
    tiny = TinyModel("deepseek_v2", writer)
    model, (x, exact) = load(tiny.save(tmp_path), tp=2, rank=1), inputs()
    w = {name.removesuffix(".weight"): it for name, it in tiny.weights.items()}
    whole = np.vstack([w[f"{ATTENTION}.q_a_proj"], w[f"{ATTENTION}.kv_a_proj_with_mqa"]])
    got = multiplied(find(model, f"{ATTENTION}.fused_qkv_a_proj"), x)
    assert relative_error(got, exact @ whole.T) < bound
    absorbed = quant_utils.get_and_maybe_dequant_weights(find(model, f"{ATTENTION}.kv_b_proj"))
    own = np.vsplit(w[f"{ATTENTION}.kv_b_proj"], 2)[1]
    assert relative_error(absorbed.cpu().numpy(), own) < SIXTEEN_BIT
    assert "serves model.layers.*.mlp.shared_experts.down_proj" in log.text
    assert "nothing replaced" not in log.text


@pytest.mark.parametrize(
    "config",
    sorted(ROOT.parent.glob("shared/whole-models/*/config.json")),
    ids=lambda it: it.parent.name,
)
def test_models_as_llm_compressor_writes_them(config, load, log):
    load(config.parent, max_model_len=32)
    assert "serves" in log.text and "nothing replaced" not in log.text


def test_activation_order(load, tmp_path):
    tiny = TinyModel("qwen3", partial(files.gptq, order=1))
    check_attention(tiny, [load(tiny.save(tmp_path))], SIXTEEN_BIT)


def test_unquantised_layers_stay_as_they_are(load, tmp_path, log):
    model = load(TinyModel("qwen3", files.gptq, plain=["down_proj"]).save(tmp_path))
    assert type(find(model, f"{MLP}.down_proj").quant_method).__name__ == "UnquantizedLinearMethod"
    assert "down_proj" not in log.text


def test_an_unquantised_model_is_told_that_nothing_was_replaced(load, tmp_path, log):
    load(TinyModel("qwen3", None, plain=["proj"]).save(tmp_path))
    assert "nothing replaced" in log.text and "serves" not in log.text


def test_a_model_from_the_hub_cache(load, tmp_path, monkeypatch):
    from huggingface_hub import constants

    entry, commit = tmp_path / "models--tests--tiny", "0" * 40
    for it in "snapshots", "refs":
        (entry / it).mkdir(parents=True)
    (entry / "refs" / "main").write_text(commit)
    TinyModel("qwen3", files.gptq).save(entry / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    config = configure(entry / "snapshots" / commit, download_dir=str(tmp_path))
    config.quant_config.model = "tests/tiny"
    assert source.Source(config.quant_config, config).checkpoint.is_quantized(f"{MLP}.up_proj")


def test_settings_choose_fp8_and_a_file(load, tmp_path, log):
    tiny = TinyModel("qwen3_moe", files.gptq)
    entry = {"scaled_gemm_f8_i4_f16-16x512x512": "paddle_tune/1 device=NVIDIA_H200 kernel=wgmma"}
    (tmp_path / "configs.txt").write_text(json.dumps(entry))
    model = load(
        tiny.save(tmp_path), {"input_format": "fp8", "op_configs": str(tmp_path / "configs.txt")}
    )
    for name in f"{ATTENTION}.o_proj", f"{MLP}.experts":
        assert find(model, name).paddle_tune.input_format == "fp8"
    check_attention(tiny, [model], FP8)
    assert "1 tuned config;" in log.text


@pytest.mark.parametrize("flags", [{}, {"tp": 2}, {"tp": 2, "enable_expert_parallel": True}])
def test_tuning_covers_every_call(flags, load, tmp_path):
    folder = TinyModel("qwen3_moe", files.gptq).save(tmp_path / "model")
    tp, ep = flags.get("tp", 1), 2 if "enable_expert_parallel" in flags else 1
    file = tmp_path / "configs.json"
    paddle_tune.ensure_tuned(folder, tp, ep=ep, server="vllm", output=file, m=[21, 42])
    model = load(folder, {"op_configs": str(file)}, **flags)
    x = inputs()[0].repeat(3, 1)  # On Hopper, experts look up no config for fewer tokens.
    multiplied(find(model, f"{ATTENTION}.qkv_proj"), x)
    multiplied(find(model, f"{ATTENTION}.o_proj"), x[:, : HIDDEN // tp].contiguous())
    ids = torch.arange(42, device=DEVICE).reshape(21, 2) % EXPERTS
    find(model, f"{MLP}.experts").forward_modular(x, torch.ones(21, 2, device=DEVICE), ids)
    assert paddle_tune.stats()["missed"] == []
    assert paddle_tune.stats()["hits"] == 4


def test_a_layer_is_one_graph_at_any_number_of_tokens(load, tmp_path):
    layer = find(load(TinyModel("qwen2", files.gptq).save(tmp_path)), f"{ATTENTION}.qkv_proj")
    graphs, (x, _) = [], inputs()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for rows in x.clone(), x.repeat(40, 1):
            assert torch.equal(compiled(rows)[0], layer(rows)[0])
    assert len(graphs) == 1 and "paddle_tune.quantized_gemm" in graphs[0].code


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, vLLM lacks groups of 16 too")
def test_one_model_holds_our_layers_and_vllms(load, tmp_path, log):
    writer = files.compressed_tensors
    tiny = TinyModel("qwen3", partial(writer, groupsize=16), attention=writer, blocks=2)
    groups = tiny.settings["config_groups"]
    sixteen = groups["group_0"] | {"targets": ["re:.*mlp.*"]}
    groups["group_0"] = sixteen
    groups["group_1"] = {
        "targets": ["re:.*attn.*"],
        "weights": sixteen["weights"] | {"group_size": 64},
    }
    tiny.settings |= {"format": "pack-quantized", "ignore": ["lm_head"]}
    model = load(tiny.save(tmp_path))
    check_attention(tiny, [model], SIXTEEN_BIT)
    assert find(model, f"{MLP}.down_proj").weight_scale.numel() == HIDDEN * WIDTH // 16
    assert log.text.count("mlp.down_proj, which CompressedTensorsLinearMethod runs") == 1


class Marker(LinearMethodBase):
    """Stands for vLLM's kernel, which a CPU may lack."""

    def create_weights(self, layer, *_, **__):
        raise NotImplementedError(f"vLLM's {layer.quant_config.get_name()} got {layer.prefix}")

    apply = create_weights


@pytest.mark.parametrize(
    ("writer", "gpu", "reason"),
    [
        (partial(files.compressed_tensors, groupsize=16), None, "group size is 16"),
        (files.fp8, card(80), "sm_89"),
    ],
)
def test_a_layer_that_we_cannot_run_goes_to_vllm(
    writer, gpu, reason, load, tmp_path, log, monkeypatch
):
    from vllm.model_executor.layers.quantization import get_quantization_config

    native = get_quantization_config("compressed-tensors")
    method = lambda self, layer, prefix: Marker() if prefix.endswith("proj") else None  # noqa: E731
    monkeypatch.setattr(native, "get_quant_method", method)
    if gpu:
        monkeypatch.setattr(source, "_card", lambda _: gpu)
    with pytest.raises(NotImplementedError, match=f"compressed-tensors got {ATTENTION}.qkv_proj"):
        load(TinyModel("qwen3", writer).save(tmp_path))
    assert "nothing replaced in model.layers.*.self_attn.qkv_proj, which Marker runs" in log.text
    assert reason in log.text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda it: setattr(it.moe_config.moe_parallel_config, "dp_size", 2), "data, context"),
        (lambda it: setattr(it.moe_config.moe_parallel_config, "enable_eplb", True), "balancing"),
        (lambda it: setattr(it, "apply_router_weight_on_input", True), "weights their input"),
        (lambda it: setattr(it, "swiglu_limit", 3.0), "limit=3.0"),
        (lambda it: it._expert_map.copy_(torch.tensor([0, -1, 1, -1])), "consecutive"),
    ],
)
def test_experts_in_a_mode_that_we_lack_go_to_vllm(
    change, reason, load, tmp_path, log, monkeypatch
):
    folder = TinyModel("qwen3_moe", files.gptq).save(tmp_path)
    layer = find(load(folder, tp=2, enable_expert_parallel=True), f"{MLP}.experts")
    config, theirs = layer.quant_config, Marker()
    monkeypatch.setattr(config.chooser.native, "get_quant_method", lambda *_: theirs)
    change(layer)
    assert config.get_quant_method(layer, layer.layer_name) is theirs
    assert reason in log.text


def test_a_model_that_changes_weights_as_it_loads_them_is_refused(load, tmp_path, monkeypatch):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    folder, original = TinyModel("qwen3", files.gptq).save(tmp_path), Qwen3ForCausalLM.load_weights
    for change in (
        lambda name, it: (name, it.flip(1) if name.endswith("k_proj.qweight") else it),
        lambda name, it: (name, 2 * it if name.endswith("up_proj.scales") else it),
        lambda name, it: (name.replace("k_proj", "v_proj"), it),
    ):
        changed = lambda self, weights, f=change: original(self, (f(*it) for it in weights))  # noqa: E731
        monkeypatch.setattr(Qwen3ForCausalLM, "load_weights", changed)
        with pytest.raises(ValueError, match="would compute another model"):
            load(folder)


def test_a_bias_is_the_one_that_vllm_loaded(load, tmp_path, monkeypatch):
    tiny, original = TinyModel("qwen2", files.gptq), DefaultModelLoader.get_all_weights

    def doubled(*given):
        return ((name, 2 * it if "bias" in name else it) for name, it in original(*given))

    monkeypatch.setattr(DefaultModelLoader, "get_all_weights", doubled)
    tiny.weights |= {name: 2 * it for name, it in tiny.weights.items() if "bias" in name}
    check_attention(tiny, [load(tiny.save(tmp_path))], SIXTEEN_BIT)


def test_new_weights_are_refused(load, tmp_path):
    model = load(TinyModel("qwen3_moe", files.gptq).save(tmp_path))
    for name in f"{ATTENTION}.q_proj.qweight", f"{MLP}.experts.0.up_proj.qweight":
        with pytest.raises(ValueError, match="cannot take new weights"):
            model.load_weights([(name, torch.zeros(32, 256, dtype=torch.int32))])


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"input_formt": "fp8"}, {}, "input_formt.*any of input_format"),
        ("fp8", {}, "give an object"),
        ({"input_format": "int8"}, {}, '"16bit" or "fp8"'),
        ({"input_format": "fp8"}, {}, "int8.*16bit"),
        ({"op_configs": "absent.json"}, {}, "absent.json"),
        (None, {"load_format": "dummy"}, "--load-format dummy"),
        (None, {"dtype": "float32"}, "float32 is not supported"),
    ],
)
def test_bad_settings_stop_the_start(settings, flags, message, load, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(TinyModel("qwen3", partial(files.gptq, bits=8)).save(tmp_path), settings, **flags)


def test_a_damaged_checkpoint_stops_the_start(load, tmp_path):
    tiny = TinyModel("qwen3", files.gptq)
    tiny.tensors[f"{MLP}.up_proj.correction"] = np.ones(WIDTH, np.float32)
    with pytest.raises(ValueError, match="up_proj.correction"):
        load(tiny.save(tmp_path / "extra"))
    file = TinyModel("qwen3", files.gptq).save(tmp_path / "cut") / "model.safetensors"
    size = file.stat().st_size
    os.truncate(file, size // 2)
    os.truncate(file, size)
    with pytest.raises(ValueError, match="download it again"):
        load(file.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it.setenv("VLLM_BATCH_INVARIANT", "1"), "VLLM_BATCH_INVARIANT asks"),
        (lambda it: it.setattr(vllm, "__version__", "0.37.0"), "this is 0.37.0"),
        (lambda it: it.setattr(vllm, "__version__", "dev"), "this is dev"),
        (
            lambda it: it.setattr(LinearMethodBase, "apply", lambda self, layer, x, residual: x),
            r"apply takes \(layer, x, residual\)",
        ),
        (
            lambda it: it.setattr(source, "_card", lambda _: card(75)),
            "cannot use this card.*sm_80",
        ),
    ],
)
def test_a_server_that_we_would_get_wrong_stops_the_start(
    change, message, load, tmp_path, monkeypatch
):
    change(monkeypatch)
    with pytest.raises(ValueError, match=message):
        load(TinyModel("qwen3", files.gptq).save(tmp_path))


def test_without_the_flag_a_checkpoint_stays_vllms(tmp_path):
    folder = TinyModel("qwen3", files.compressed_tensors).save(tmp_path)
    assert configure(folder, quantization=None).quant_config.get_name() == "compressed-tensors"
