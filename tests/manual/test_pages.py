"""The manual's links lead somewhere, its flags exist, and its examples run on the CPU."""

import re
import shlex
import shutil

import pytest
from command_line import ROOT, SAMPLE, TINY_MODEL, run, write_json

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"^ *(?:tools/in-venv )?(?:paddle-tune |python -m paddle_tune[. ])(.*)", re.M)
LINES = sorted({line for page in PAGES for line in COMMAND.findall(page.read_text())})
SYNOPSES = [line for line in LINES if "[" in line]
EXAMPLES = [line for line in LINES if "[" not in line]
TUNERS = {"fp8int4", "grouped", "pretune"}


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """Holds the files that the examples name, with tiny models in place of the real ones."""
    monkeypatch.chdir(tmp_path)
    experts = {"num_experts": 8, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
    for name, more in ("Qwen3-8B", {}), ("Qwen3-30B-A3B", experts):
        (tmp_path / name).mkdir()
        write_json(tmp_path / name / "config.json", TINY_MODEL | more)
    for name in "h200.json", "l40s.json":
        shutil.copy(SAMPLE, name)
    shutil.copy(SAMPLE.with_name("exhaustive_h200.log.jsonl"), "hopper.log.jsonl")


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


@pytest.mark.parametrize("line", SYNOPSES)
def test_a_synopsis_names_real_flags(line):
    command = re.match(r"[a-z0-9-]+( [a-z]+\b)?", line)[0].split()
    flags = set(re.findall(r"--[\w-]+", run(*command, "--help").out))
    assert set(re.findall(r"--[\w-]+", line)) <= flags


@pytest.mark.parametrize("line", [line for line in EXAMPLES if not line.startswith("heuristic")])
def test_a_command_runs(workplace, line):
    words = shlex.split(line.replace("/models/", ""), comments=True)
    if words[0] in TUNERS:
        is_large = "qwen3_8b" in words or any(word.isdigit() and int(word) > 512 for word in words)
        words += ["--device", "cpu", *(["--dry-run"] if is_large else ["--m", "2"])]
    status, out, err = run(*words)
    assert status == 0, err
    assert out or err


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(workplace, page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if re.search(r"import paddle\b", code):
        pytest.importorskip("paddle")
    exec(code, {"local_rank": "cpu"})
