"""What fuzz.py feeds. Each target reads bytes as the product would, and uses the result.

A target returns on a clean refusal, and raises on a fault. It writes in the current folder.
"""

import json
import math
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from paddle_tune import _core, runtime
from paddle_tune.errors import InputError
from paddle_tune.heuristic import measurements, regret
from paddle_tune.models import deepgemm, load_model
from paddle_tune.release import devices
from paddle_tune.release.verify import verify_file
from paddle_tune.report.page import render_page
from paddle_tune.report.spreadsheet import render_csv
from paddle_tune.runtime.misses import MissList, read_misses
from paddle_tune.store import config_file, heuristic_file, log, pending, sweep_entry
from paddle_tune.store.diff import diff_files
from paddle_tune.store.results import read_results
from paddle_tune.store.tuning_key import TuningKey, parse_key
from paddle_tune.sweeping.lookup import BestConfigs

sys.path.append(str(Path(__file__).resolve().parent))  # runpy does not add this folder.
import fuzz_calls
import fuzz_checkpoints
import fuzz_settings

SAMPLES = Path(__file__).resolve().parents[2] / "tests" / "samples"
CONFIG_FILES = sorted(it.name.removesuffix(".log.jsonl") for it in SAMPLES.glob("*.json.log.jsonl"))
CPU = _core.device_info(_core.CPU)
CARDS = devices.descriptions("Card", {}) if _core.build_info()["cuda"] else []
DEVICES = [CPU, *CARDS]
MODEL = heuristic_file.read(SAMPLES / "heuristic_v1.json")[0].compile()
CELLS = [
    TuningKey(op, m, 4096, 7168)
    for m in (16, 2048)
    for op in (
        *(
            _core.gemm_op(it.name, it.groupsizes[0], bool(it.zero_point_groupsizes), layout, 8)
            for it in _core.PACKINGS.values()
            for layout in it.layouts
        ),
        _core.gemm_op("int4_fp8", -1),
        _core.gemm_op("fp8_block", 128, False, "contiguous", 8),
        _core.matmul_op("float16", bias="row"),
    )
] + [TuningKey(_core.gather_rows_op("int32"), 16, 8192, 1)]


class Target(NamedTuple):
    read: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]


def saved(data: bytes, name: str = "input") -> str:
    Path(name).write_bytes(data)
    return name


def samples(*names: str) -> Callable[[], list[bytes]]:
    """Their entries are moved to this CPU, where every build can use them."""
    device = CPU["name"].encode()
    return lambda: [(SAMPLES / name).read_bytes().replace(b"CARD_A", device) for name in names]


def read_config_text(data: bytes) -> None:
    """A key, a space and a config."""
    key, _, config = data.decode(errors="replace").partition(" ")
    if not (cell := parse_key(key)):
        return
    for device in DEVICES:
        try:
            if _core.why_unusable(*cell, device, config):
                continue
        except ValueError:
            continue
        assert not _core.why_unusable(cell.op, 1, cell.n, cell.k, device, config), "M decided"
        assert 0 < _core.cost_terms(*cell, device, config)[-1] < math.inf
        assert 0 < _core.predict(*cell, device, config, MODEL) < math.inf
        with suppress(ValueError):  # This asks about the exact M, which may be too large.
            _core.workspace_bytes(*cell, device, config)


def config_texts() -> list[bytes]:
    return [
        f"{cell.text} {config}".encode()
        for cell in CELLS
        for device in DEVICES
        if not _core.why_unsupported(cell.op, cell.n, cell.k, device)
        for config, _ in _core.candidates(*cell, device)[::40]
    ]


def rank_cell(data: bytes) -> None:
    """A key, as a miss list may give it."""
    if not (cell := parse_key(data.decode(errors="replace"))):
        return
    for device in DEVICES:
        if not _core.why_unsupported(cell.op, cell.n, cell.k, device):
            ranked = _core.candidates(*cell, device)
            assert all(0 < microseconds < math.inf for _, microseconds in ranked)
            assert not _core.why_unusable(*cell, device, ranked[0][0])


def keys() -> list[bytes]:
    """Also the largest, since overflows need several large sizes at once."""
    large = [
        it._replace(m=32768, n=2**bits - 16, k=2**bits - 16) for it in CELLS for bits in (24, 30)
    ]
    return [cell.text.encode() for cell in dict.fromkeys([*CELLS, *large])]


def use_results(path: str, log_path: str | None = None) -> None:
    file = read_results(path, log_path)
    render_csv(file)
    render_page(file, "title", [])


def read_op_configs(data: bytes) -> None:
    path = saved(data, "configs")
    try:
        contents = config_file.read(path)
    except InputError:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", _core.ConfigWarning)
        assert runtime.load(path) == len(contents.rows)
    use_results(path)
    verify_file(path, "cpu", run=False)
    diff_files(SAMPLES / "op_configs_v1.json", path)
    config_file.write(path, contents.values)
    assert config_file.read(path).values == contents.values


def read_pending(data: bytes) -> None:
    path = saved((SAMPLES / "op_configs_v1.json").read_bytes(), "configs")
    saved(data, pending.path_for(path))
    config_file.settle(path)
    after, before = config_file.read(path), config_file.read(SAMPLES / "op_configs_v1.json")
    assert {row[:2] for row in after.rows} >= {row[:2] for row in before.rows}


def pending_winners() -> list[bytes]:
    change = pending.Change(CELLS[0].text, "Card", "kernel=cpu", "")
    return [json.dumps({"format": pending.FORMAT} | change._asdict()).encode()]


def read_log(data: bytes) -> None:
    path = saved(data)
    for name in CONFIG_FILES:
        use_results(str(SAMPLES / name), path)
    reader = log.Reader(path)
    records = list(reader.with_trials())
    assert all(m >= 0 for it in records if isinstance(it, log.Winner) for m in it.ms_in_blocks)
    assert len(list(log.Reader(saved(log.encode(records), "again")).with_trials())) == len(records)
    for name, facts in reader.devices.items():
        devices.why_unusable(CELLS[0], "kernel=wgmma", devices.descriptions(name, facts))
    for cells in measurements.read_logs([path]).keys.values():
        regret.score(MODEL, cells)


def logs() -> list[bytes]:
    recorded = (SAMPLES / "exhaustive_h200.log.jsonl").read_bytes().splitlines(keepends=True)
    on_cpu = [
        log.Timing(key=CELLS[0], device=CPU["name"], driver="", kernel_version="", config=it, us=1)
        for it, _ in _core.candidates(*CELLS[0], CPU)[:2]
    ]
    whole = [Path(log.path_for(SAMPLES / name)).read_bytes() for name in CONFIG_FILES]
    whole.append((SAMPLES / "blocks_v1.log.jsonl").read_bytes())
    return [*whole, b"".join(recorded[:3]), log.encode(on_cpu, CPU)]


def read_miss_list(data: bytes) -> None:
    path = saved(data)
    try:
        before = read_misses(path)
        MissList(path).add([(CELLS[0].text, "Card")])
    except InputError:
        return
    assert set(read_misses(path)) == {*before, CELLS[0]}


def read_heuristic(data: bytes) -> None:
    try:
        models = heuristic_file.read_compiled(saved(data))
    except InputError:
        return
    _core.set_models({(it.variant, it.compute_capability): model for it, model in models})
    assert all(0 < us < math.inf for _, us in _core.candidates(*CELLS[0], CPU))


def read_sweep_entry(data: bytes) -> None:
    """A shape or a config."""
    text = data.decode(errors="replace")
    if parameters := sweep_entry.parse(text):
        assert sweep_entry.parse(sweep_entry.spell(parameters, "it")) == parameters
        entries = {sweep_entry.Case("k", text).key: config_file.compose([], {CPU["name"]: text})}
        path = saved(json.dumps(entries).encode(), "sweeps")
        best = BestConfigs("k", path, "cpu")
        for size in 1e-300, 64:
            best.nearest(**dict.fromkeys(parameters, size))
        use_results(path)


def read_model(data: bytes) -> None:
    with suppress(InputError):
        model = load_model(saved(data))
        for tp, ep in (1, 1), (2, 1), (8, 4):
            assert all(layer.n > 0 and layer.k > 0 for layer in model.layers(tp, ep))
            deepgemm.sections(deepgemm.with_assumed_shared_experts(model), tp, ep)


def model_configs() -> list[bytes]:
    dense = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    dense |= {"intermediate_size": 1024, "vocab_size": 1000, "num_hidden_layers": 4}
    routed = {"moe_num_experts": [8, 8], "moe_intermediate_size": [128, 64], "moe_k": 2}
    routed |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "hidden_act": "silu"}
    latent = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim", "index_n_heads"), 64)
    latent |= dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "index_head_dim"), 32)
    nested = {"model_type": "qwen2", "attention_bias": True, "text_config": dense}
    settings = {"quant_method": "awq", "group_size": 64, "modules_to_not_convert": ["o_proj"]}
    quantized = dense | routed | {"quantization_config": settings}
    configs = dense, dense | routed, dense | latent, nested, quantized
    return [json.dumps(it).encode() for it in configs]


TARGETS = {
    "config_text": Target(read_config_text, config_texts),
    "cell": Target(rank_cell, keys),
    "op_configs": Target(read_op_configs, samples(*CONFIG_FILES)),
    "pending": Target(read_pending, pending_winners),
    "log": Target(read_log, logs),
    "misses": Target(read_miss_list, samples("misses_v1.jsonl")),
    "heuristic": Target(read_heuristic, samples("heuristic_v1.json")),
    "sweep_entry": Target(read_sweep_entry, lambda: [b"M=64", b'a=[1,[2.5]] b="x" c=null d=true']),
    "model": Target(read_model, model_configs),
    "op_call": Target(fuzz_calls.call_op, fuzz_calls.calls),
    "int4_shard": Target(fuzz_calls.cut_weight, fuzz_calls.cuts),
    "checkpoint": Target(fuzz_checkpoints.read_checkpoint, fuzz_checkpoints.checkpoints),
    "shard_header": Target(fuzz_checkpoints.read_header, fuzz_checkpoints.headers),
    "shard_index": Target(fuzz_checkpoints.read_index, fuzz_checkpoints.indexes),
    "settings_file": Target(fuzz_checkpoints.read_settings, fuzz_checkpoints.settings_files),
    "vllm_settings": Target(fuzz_settings.read_vllm_settings, fuzz_settings.vllm_settings),
}
if find_spec("torch"):
    TARGETS["state_dict"] = Target(fuzz_settings.read_state_dict, fuzz_settings.state_dicts)
