import importlib
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from command_line import ROOT

STAND_IN = Path(__file__).with_name("stand_in")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The stand-in and pyproject.toml's entry point are on the path, and nothing is imported."""
    pytest.importorskip("paddle")
    group, line = re.search(
        r'\[project.entry-points."(.*)"\]\n(.*)', (ROOT / "pyproject.toml").read_text()
    ).groups()
    metadata = tmp_path / "site" / "paddle_tune-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: paddle_tune\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n" + line.replace('"', ""))
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setenv("FD_PLUGINS", "other,paddle_tune")
    monkeypatch.chdir(tmp_path)
    yield lambda name: importlib.import_module(f"fastdeploy.model_executor.{name}")
    for name in [name for name in sys.modules if name.partition(".")[0] == "fastdeploy"]:
        del sys.modules[name]


@pytest.fixture
def server(installed):
    """A worker that has started, with what builds its settings and layers."""
    models = installed("models")

    def quant_config(name, is_quantized=False, **more):
        if name == "w4afp8":
            return installed("layers.quantization.w4afp8").W4AFP8Config(is_quantized, **more)
        if name == "ernie":  # What its wint4 becomes.
            mix = installed("layers.quantization.mix_quant").MixQuantConfig
            return mix("weight_only_int8", "weight_only_int4", not is_quantized, **more)
        config = installed("layers.quantization.weight_only").WeightOnlyConfig
        return name and config(f"weight_only_{name[1:]}", not is_quantized)

    def settings(loader="default", model_format="paddle", dtype="bfloat16", **quant):
        tp, ep, rank = quant.pop("tp", 1), quant.pop("ep", 1), quant.pop("rank", 0)
        return SimpleNamespace(
            quant_config=quant_config(quant.pop("quantization", "w4afp8"), **quant),
            load_config=SimpleNamespace(load_choices=loader, dynamic_load_weight=False),
            parallel_config=SimpleNamespace(tp=tp, ep=ep, rank=rank, tensor_parallel_size=tp),
            model_config=SimpleNamespace(
                model={},
                model_format=model_format,
                dtype=dtype,
                is_quantized=quant.get("is_quantized", False),
                is_moe_quantized=quant.get("is_moe_quantized", False),
                moe_phase="prefill",
                num_max_dispatch_tokens_per_rank=8,
            ),
        )

    return SimpleNamespace(
        settings=settings,
        load_default=models.load_default,
        load_default_v1=models.load_default_v1,
        warmed_up=installed("graphs").warmed_up,
        KernelReached=installed("ops.gpu").KernelReached,
        FusedMoE=models.moe.FusedMoE,
        Linear=models.linear.Linear,
        MergedLinear=models.linear.MergedLinear,
        RowLinear=models.linear.RowLinear,
        SiluAndMul=installed("layers.activation").SiluAndMul,
    )
