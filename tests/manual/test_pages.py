"""The manual's links lead somewhere, and each of its code blocks runs on the CPU.

A command that needs a GPU, a server, the network or minutes of time is only parsed.
"""

import argparse
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial

import checkpoint_files
import numpy as np
import pytest
from command_line import ROOT, SAMPLE, TINY_MODEL, refusal, run, write_json

import paddle_tune
from paddle_tune import runtime
from paddle_tune.checkpoint import plain_experts
from paddle_tune.models.presets import PRESETS
from paddle_tune.tuning.serving import QUANTIZATIONS
from paddle_tune.vllm.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROJECT = (ROOT / "pyproject.toml").read_text()
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.DOTALL)
INDENTED = re.compile(r"\n\n((?: {4}.*\n)+)")
TORCH = re.compile(r"^(import torch|from paddle_tune\.torch)", re.M)
TUNERS = {"tune", "fp8int4", "grouped", "pretune"}
AWQ = "Qwen3-30B-A3B-AWQ"
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
}


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def fenced(page, *languages):
    return [code for language, code in FENCED.findall(page.read_text()) if language in languages]


def shell_blocks(page):
    """The indented blocks, but for the diagrams of the architecture page."""
    blocks = INDENTED.findall(FENCED.sub("", page.read_text()))
    return [it for it in blocks if page.name != "architecture.md" or not re.search("->|---", it)]


def write_awq_model(folder):
    sizes = {"hidden_size": 128, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"moe_intermediate_size": 128, "num_experts": 8, "vocab_size": 256}
    outputs = {"self_attn.q": 128, "self_attn.k": 64, "self_attn.v": 64, "self_attn.o": 128}
    outputs |= {f"mlp.experts.{e}.{it}": 128 for e in range(8) for it in ("gate", "up", "down")}
    shapes = {f"model.layers.0.{name}_proj": (n, 128) for name, n in outputs.items()}
    rng = np.random.default_rng(0)
    tensors, _, settings = checkpoint_files.layers(checkpoint_files.awq, rng, shapes)
    checkpoint_files.save(folder, tensors, settings, **QWEN3_30B | sizes)


def words_of(line):
    return shlex.split(line.replace("/models/", ""), comments=True)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """Holds the files that the examples name, with tiny models in place of the real ones."""
    monkeypatch.chdir(tmp_path)
    experts = {"num_experts": 8, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
    for name, more in ("Qwen3-8B", {}), ("Qwen3-30B-A3B", experts):
        (tmp_path / name).mkdir()
        write_json(tmp_path / name / "config.json", TINY_MODEL | more)
    write_awq_model(tmp_path / AWQ)
    for name in "h200.json", "l40s.json":
        shutil.copy(SAMPLE, name)
    shutil.copy(SAMPLE.with_name("exhaustive_h200.log.jsonl"), "hopper.log.jsonl")
    yield
    runtime.reset()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_every_fenced_block_is_of_a_kind_that_is_tested():
    kinds = {(page.name, it) for page in PAGES for it, _ in FENCED.findall(page.read_text())}
    assert {it for it in kinds if it[1] not in ("py", "python")} == {
        ("checkpoints.md", "console"),
        ("checkpoints.md", "json"),
        ("fastdeploy.md", "json"),
        ("formats.md", "json"),
        ("formats.md", "text"),
    }


def check_command(words):
    if any("[" in word for word in words):  # A synopsis.
        flags = set(re.findall(r"--[\w-]+", run(words[0], "--help").out))
        assert set(re.findall(r"--[\w-]+", " ".join(words))) <= flags
        return
    if words[0] in TUNERS:
        is_large = "qwen3_8b" in words or any(word.isdigit() and int(word) > 512 for word in words)
        words += ["--device", "cpu", *(["--dry-run"] if is_large else ["--m", "2"])]
    elif words[:2] == ["heuristic", "collect"]:
        quick = ["--dry-run"] if "--shapes" in words else ["--max-flops", "3e6"]
        words += ["--device", "cpu", "--shapes", "2", *quick]
    elif words[:2] == ["heuristic", "fit"]:
        pytest.importorskip("sklearn")
        words += ["--trees", "1", "--output", "paddle_tune_heuristic.json"]
    status, out, err = run(*words)
    assert status == 0, err
    assert out or err


def check_script(monkeypatch, script, *words):
    """Stops the script once it has parsed its flags."""

    class Parsed(BaseException):
        pass

    def parse_and_stop(parser, args=None):
        parse(parser, args)
        raise Parsed

    if TORCH.search((ROOT / script).read_text()):
        pytest.importorskip("transformers")
    parse = argparse.ArgumentParser.parse_args
    with monkeypatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(shutil, "which", lambda name: name)  # Another Python, or an old nvcc.
        patch.setattr(sys, "argv", [script, *words])
        patch.syspath_prepend((ROOT / script).parent)
        runpy.run_path(str(ROOT / script), run_name="__main__")


def check_pip(words):
    for extra in re.findall(r"\.\[(\w+)\]", " ".join(words)):
        assert f"\n{extra} = [" in PROJECT
    subprocess.run([sys.executable, "-m", "pip", *words, "--help"], check=True, capture_output=True)


def check_vllm(words):
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert flags.pop("--quantization") == paddle_tune.vllm.NAME
    settings = Settings.of(json.loads(flags.pop("--additional-config", "{}")))
    assert not flags
    if settings.op_configs:
        assert paddle_tune.load(settings.op_configs)


def check_fastdeploy(words):
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert flags.keys() == {"--model", "--quantization"}
    assert flags["--quantization"] in QUANTIZATIONS


def check_variable(monkeypatch, name, value):
    if name == "FD_PLUGINS":
        assert f'register_plugins"]\n{value} = ' in PROJECT
    elif name == "FLAGS_fastdeploy_op_configs":
        monkeypatch.setenv(name, value)
        assert paddle_tune.stats()["entries"]
    elif name == "PADDLE_TUNE_HEURISTIC":
        assert paddle_tune.load_heuristic(value)
    else:
        assert f"'{name}'" in (ROOT / "setup.py").read_text()


def check_line(monkeypatch, words):
    match words:
        case []:
            pass
        case ["export" | "tools/in-venv", *rest]:  # The tests already run in that environment.
            check_line(monkeypatch, rest)
        case [setting, *rest] if "=" in setting:
            check_variable(monkeypatch, *setting.replace("$PWD", ".").split("="))
            check_line(monkeypatch, rest)
        case ["paddle-tune", *rest] | ["python", "-m", "paddle_tune", *rest]:
            check_command(rest)
        case ["pytest", *paths] | ["python", "-m", "pytest", *paths]:  # This very suite.
            assert all((ROOT / path).exists() for path in paths)
        case ["python", script, *rest] if script.endswith(".py"):  # A GPU, a download or a build.
            check_script(monkeypatch, script, *rest)
        case ["pip", *rest]:  # The network, and a build. check_install.py runs these.
            check_pip(rest)
        case ["micromamba", *_]:  # The network, and no flag is ours.
            pass
        case ["vllm", "serve", _, *rest]:  # A server. tests/vllm_server starts it.
            check_vllm(rest)
        case ["python", "-m", "fastdeploy.entrypoints.openai.api_server", *rest]:  # A server.
            check_fastdeploy(rest)
        case _:
            pytest.fail(f"no test knows how to run `{shlex.join(words)}`")


def expanded(block):
    """The lines of a block, with any `name="value"` filled in and braces expanded as by bash."""
    lines, names = [], {}
    for line in block.replace("\\\n", " ").splitlines():
        if found := re.fullmatch(r'\s*([a-z]+)="(.*)"', line):
            names[f"${found[1]}"] = found[2]
        else:
            lines.append(re.sub(r"\$[a-z]+", lambda name: names[name[0]], line))
    return [[it for word in words_of(line) for it in without_braces(word)] for line in lines]


def without_braces(word):
    if not (found := re.fullmatch(r"([\w.]*)\{([\w.,]*)\}(.*)", word)):
        return [word]
    return [it for part in found[2].split(",") for it in without_braces(found[1] + part + found[3])]


@pytest.mark.parametrize("page", list(filter(shell_blocks, PAGES)), ids=lambda page: page.name)
def test_commands_run(workplace, monkeypatch, page):
    for block in shell_blocks(page):
        for words in expanded(block):
            check_line(monkeypatch, words)


def write_transformers_models(folder, rng):
    from tiny_models import save_tokenizer, tiny, write_awq

    shutil.rmtree(folder / AWQ)
    write_awq(folder / AWQ, rng, tiny("qwen3_moe"))
    save_tokenizer(folder / AWQ)
    tiny("qwen3").save_pretrained(folder / "Qwen3-8B")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if fenced(page, "py", "python")], ids=lambda page: page.name
)
def test_python_examples_run(workplace, monkeypatch, tmp_path, rng, page):
    monkeypatch.setattr(paddle_tune, "ensure_tuned", partial(paddle_tune.ensure_tuned, m=[2]))
    names = {"local_rank": "cpu", "folder": AWQ}
    for code in fenced(page, "py", "python"):
        if re.search(r"import paddle\b|paddle_tune\.nn", code):
            pytest.importorskip("paddle")
        if TORCH.search(code):
            pytest.importorskip("torch")
        if "from transformers" in code:
            write_transformers_models(tmp_path, rng)
        exec(code.replace("/models/", "").replace('"cuda"', '"cpu"'), names)


def test_the_stated_structure_is_accepted(workplace, tmp_path):
    (stated,) = fenced(ROOT / "docs/checkpoints.md", "json")
    config = tmp_path / AWQ / "config.json"
    unknown = json.loads(config.read_text()) | {"model_type": "unheard_of"}
    write_json(config, unknown)
    with pytest.raises(ValueError, match="unheard_of"):
        plain_experts(AWQ, "model.layers.0.mlp")
    write_json(config, unknown | json.loads(stated))
    assert plain_experts(AWQ, "model.layers.0.mlp").count == 8


def test_the_mix_for_fastdeploy_names_settings_that_we_serve():
    """Running it needs a server."""
    (mix,) = map(json.loads, fenced(ROOT / "docs/fastdeploy.md", "json"))
    assert {mix["dense_quant_type"], mix["moe_quant_type"]} <= set(QUANTIZATIONS)


def test_the_sample_files_are_read(workplace, tmp_path):
    page = ROOT / "docs/formats.md"
    (configs, miss), (ranges,) = fenced(page, "json"), fenced(page, "text")
    (tmp_path / "misses.jsonl").write_text(miss)
    assert "fp8_gemm" in run("tune", "--from-misses", "misses.jsonl", "--dry-run").out
    key = "scaled_gemm_f8_i4_f16-2048x4096x4096"
    write_json(tmp_path / "configs.json", json.loads(configs) | {key: ranges})
    write_json(tmp_path / "empty.json", {})
    added = run("diff", "empty.json", "configs.json").out
    assert "split_k=4" in added and "m<=1056" in added


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_model_is_never_named_as_on_a_hub(page):
    for model in re.findall(r"--model ([\w./-]+)", page.read_text()):
        assert model.startswith("/") or model == "FOLDER" or model in PRESETS


@pytest.mark.parametrize("command", ["fp8int4", "pretune", "shapes", "deepgemm-config"])
def test_a_hub_name_is_refused_with_the_remedy(workplace, command):
    assert "download the model" in refusal(command, "--model", "Qwen/Qwen3-8B")
    assert "--model FOLDER" in run(command, "--help").out


def test_shapes_prints_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    (tmp_path / AWQ).mkdir()
    write_json(tmp_path / "Qwen3-30B-A3B-AWQ/config.json", QWEN3_30B | {"quantization_config": awq})
    shown = re.search(r"paddle-tune (shapes .*)\n([^`]*)", text_of("checkpoints.md"))
    assert run(*words_of(shown[1])).out == shown[2]


def test_the_tune_for_fastdeploy_covers_its_model(workplace):
    for line in re.findall(r"^ +paddle-tune (.*)", text_of("fastdeploy.md"), re.M):
        assert run(*words_of(line), "--device", "cpu", "--m", 2).status == 0
    flags = "--model", "Qwen3-30B-A3B", "--device", "cpu", "--m", 2, "--strict"
    flags += "--for", "fastdeploy", "--quantization", "wint4"
    status, out, _ = run("verify", "fastdeploy_op_configs.json", *flags)
    assert status == 0, out
    assert "int4_16bit_grouped" in out


def test_the_release_leaves_the_files_that_the_page_names(workplace, monkeypatch, tmp_path):
    page = text_of("tuning.md")
    script, *words = words_of(re.search(r"python (tools/tune_release.*)", page)[1])
    monkeypatch.setattr(sys, "argv", [script, *words, "--device", "cpu", "--m", "2"])
    assert runpy.run_path(str(ROOT / script))["release"]() == 0
    left = [it.name for it in (tmp_path / "release").iterdir() if it.suffix != ".lock"]
    assert len(left) == 4
    assert [name for name in left if f"`{name}`" not in page] == []
