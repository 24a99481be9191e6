"""install(), on a stand-in with FastDeploy's layout."""

import importlib
import sys

import pytest

pytest.importorskip("paddle")
from paddle_tune import fastdeploy as ours

GPU = "fastdeploy.model_executor.ops.gpu"
MOE = "fastdeploy.model_executor.layers.moe"
SOURCES = {
    GPU: """
def scaled_gemm_f8_i4_f16(): ...
def scaled_gemm_f8_i4_f16_weight_quantize(): ...
def unrelated(): ...
""",
    f"{GPU}.deep_gemm": """
def gemm_fp8_fp8_bf16_nt(): ...
def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(): ...
def m_grouped_gemm_fp8_fp8_bf16_nt_masked(): ...
def ceil_div(): ...
""",
    MOE: f"""
from {GPU} import deep_gemm, scaled_gemm_f8_i4_f16, unrelated
from {GPU}.deep_gemm import m_grouped_gemm_fp8_fp8_bf16_nt_contiguous
from {GPU}.deep_gemm import m_grouped_gemm_fp8_fp8_bf16_nt_masked as masked
nothing = None
""",
}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def write(sources):
        for name, source in sources.items():
            folder = tmp_path
            for part in name.split("."):
                folder /= part
                folder.mkdir(exist_ok=True)
                (folder / "__init__.py").touch()
            (folder / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "fastdeploy"]:
        del sys.modules[name]


@pytest.mark.parametrize("moe_first", [True, False])
def test_before_or_after_the_moe_module(stand_in, moe_first):
    stand_in(SOURCES)
    if moe_first:
        importlib.import_module(MOE)
    replaced = ours.install()
    moe, gpu = importlib.import_module(MOE), importlib.import_module(GPU)

    for name in set(ours.__all__) - {"install"}:
        home = gpu if "f8_i4" in name else gpu.deep_gemm
        assert getattr(home, name) is getattr(ours, name)
        assert f"{home.__name__}.{name}" in replaced
    assert moe.masked is ours.m_grouped_fp8_gemm_nt_masked
    assert moe.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous is ours.m_grouped_fp8_gemm_nt_contiguous
    assert moe.scaled_gemm_f8_i4_f16 is ours.scaled_gemm_f8_i4_f16
    assert (f"{MOE}.masked" in replaced) == moe_first
    assert (moe.unrelated.__module__, moe.nothing) == (GPU, None)
    assert gpu.deep_gemm.ceil_div.__module__ == f"{GPU}.deep_gemm"
    assert ours.install() == []


def test_a_build_without_deep_gemm(stand_in):
    stand_in({GPU: SOURCES[GPU]})
    replaced = ours.install()
    assert len(replaced) == 3
    assert all("f8_i4" in name for name in replaced)


def test_a_broken_deep_gemm_changes_nothing(stand_in):
    stand_in(SOURCES | {f"{GPU}.deep_gemm": "import its_missing_dependency"})
    with pytest.raises(ModuleNotFoundError, match="its_missing_dependency"):
        ours.install()
    assert sys.modules[GPU].scaled_gemm_f8_i4_f16.__module__ == GPU


def test_without_fastdeploy(stand_in):
    stand_in({"fastdeploy": ""})
    with pytest.raises(ModuleNotFoundError, match="needs FastDeploy"):
        ours.install()
