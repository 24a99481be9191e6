"""From each tool's quantisation settings to a layer's scheme."""

import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from paddle_tune.checkpoint.scheme import (
    ACTIVATION_ORDER,
    FP8_BLOCK,
    MXFP4_GROUPSIZE,
    PER_CHANNEL,
    UNQUANTIZED,
    Layout,
    Scheme,
    unsupported,
)
from paddle_tune.checkpoint.section import Section
from paddle_tune.checkpoint.tensors import read_object
from paddle_tune.errors import excerpt

_IGNORE_LISTS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_ROUTED_EXPERT = re.compile(r"(^|\.)experts\.|\.mlp[12]_weight$")
_PLAIN_NAME = re.compile(r"[\w.]+")
_ERNIE_LAYOUTS: dict[str, Layout] = {"w4afp8": "ernie_w4afp8", "w4a8": "ernie_w4a8"}
_AUTO_ROUND_LAYOUTS: dict[str, Layout] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


class Quantization:
    """A checkpoint's settings. It is false if the checkpoint has none."""

    def __init__(self, config: Section, folder: Path | None) -> None:
        self._settings = _find_settings(config, folder)
        self._method = self._settings.get("quant_method", "").lower()
        if "moe_quant_type" in self._settings.values:
            self._method = "ernie"
        ignored = self._settings.texts(*_IGNORE_LISTS)
        self._ignored_patterns = [
            self._settings.pattern(it[3:]) for it in ignored if it.startswith("re:")
        ]
        self._ignored_globs = [it for it in ignored if "*" in it and not it.startswith("re:")]
        self.ignored_names = {it.strip(".") for it in ignored if not it.startswith("re:")}

    def __bool__(self) -> bool:
        return bool(self._settings)

    def ignores(self, layer: str) -> bool:
        """A plain entry names any run of a layer's dotted parts: "gate" is not "gate_proj"."""
        parts = layer.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return (
            not self.ignored_names.isdisjoint(runs)
            or any(pattern.match(layer) for pattern in self._ignored_patterns)
            or any(fnmatchcase(f".{layer}.", f"*.{it}.*") for it in self._ignored_globs)
        )

    def scheme(self, layer: str) -> Scheme:
        """How the layer is stored, unless it is ignored."""
        if not self:
            return UNQUANTIZED
        if self._method not in _METHODS:
            return unsupported(
                f"its quant_method is {excerpt(self._method)}; "
                "export it as compressed-tensors, awq or gptq"
            )
        return _METHODS[self._method](self._settings, layer)


def _find_settings(config: Section, folder: Path | None) -> Section:
    def beside(name: str) -> Section:
        path = None if folder is None else folder / name
        return Section(read_object(path) if path and path.is_file() else {}, str(path))

    # It comes first, since a model that was quantised again keeps its old config.json.
    if modelopt := beside("hf_quant_config.json").section("quantization"):
        return Section(modelopt.values | {"quant_method": "modelopt"}, modelopt.source)
    if own := config.section("quantization_config") or config.section("compression_config"):
        own.values.setdefault("expert_dtype", config.get("expert_dtype", ""))
        return own
    if gptq := beside("quantize_config.json"):
        return Section({"quant_method": "gptq"} | gptq.values, gptq.source)
    return beside("quantization_config.json")


def _int4(layout: Layout, bits: int, groupsize: int, asymmetric: bool = False) -> Scheme:
    if bits != 4:
        return unsupported(f"its weights have {bits} bits; only 4 bits are read")
    return Scheme(layout, groupsize if groupsize > 0 else PER_CHANNEL, asymmetric)


def _compressed_tensors(settings: Section, layer: str) -> Scheme:
    group = _config_group(settings, layer)
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights:
        return UNQUANTIZED
    if _transforms_activations(settings):
        return unsupported("its transform_config rotates activations at run time; leave that out")
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    groupsize = weights.get("group_size", PER_CHANNEL)
    strategy = weights.get("strategy", "group" if groupsize > 0 else "channel")
    if (kind, bits, strategy, groupsize) == ("float", 4, "group", MXFP4_GROUPSIZE):
        return Scheme("mxfp4")
    if (kind, bits, strategy) == ("float", 8, "block"):
        return _fp8_block(weights.get("block_structure", []))
    if kind != "int" or strategy not in ("group", "channel"):
        return unsupported(
            f"its weights are {bits}-bit {excerpt(kind)} with the strategy {excerpt(strategy)}; "
            "int4 by group or channel, MXFP4 and block-scaled fp8 are read"
        )
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        return unsupported(ACTIVATION_ORDER)
    groupsize = groupsize if strategy == "group" else PER_CHANNEL
    scheme = _int4("compressed_tensors", bits, groupsize, not weights.get("symmetric", True))
    is_fp8 = (inputs.get("type", "int"), inputs.get("num_bits", 8)) == ("float", 8)
    return replace(scheme, static_x=is_fp8 and not inputs.values.get("dynamic"))


def _config_group(settings: Section, layer: str) -> Section:
    """A layer's own name outranks a pattern, and a pattern its class."""
    sections = settings.section("config_groups")
    groups = [sections.section(key) for key in sections.values]
    targets = {target: group for group in groups for target in group.texts("targets")}
    patterns = (
        it
        for it in sorted(targets)
        if it.startswith("re:") and settings.pattern(it[3:]).match(layer)
    )
    chosen = next((it for it in (layer, *patterns, "Linear") if it in targets), None)
    return Section({}, settings.source) if chosen is None else targets[chosen]


def _transforms_activations(settings: Section) -> bool:
    groups = settings.section("transform_config").section("config_groups")
    return any(
        isinstance(step, dict) and step.get("location") in ("input", "output")
        for key in groups.values
        for step in groups.section(key).get("apply", [])
    )


def _awq(settings: Section, layer: str) -> Scheme:
    if (version := settings.get("version", "gemm").lower()) != "gemm":
        return unsupported(f"its AWQ version is {excerpt(version)}; only gemm is read")
    groupsize = settings.get("group_size", 128)
    return _int4("awq", settings.get("bits", 4), groupsize, settings.get("zero_point", True))


def _gptq(settings: Section, layer: str) -> Scheme:
    dynamic = settings.section("dynamic")
    for rule in dynamic.values:
        if settings.pattern(re.sub(r"^[-+]:", "", rule)).match(layer):
            if rule.startswith("-:"):
                return UNQUANTIZED
            settings = Section(settings.values | dynamic.section(rule).values, settings.source)
            break
    version = settings.get("checkpoint_format", settings.get("format", "gptq"))
    if version not in ("gptq", "gptq_v2"):
        return unsupported(f"its GPTQ format is {excerpt(version)}; gptq and gptq_v2 are read")
    scheme = _int4(
        "gptq" if version == "gptq" else "gptq_v2",
        settings.get("bits", 4),
        settings.get("group_size", 128),
        not settings.get("sym", True),
    )
    reordered = settings.get("desc_act", False) and not settings.get("static_groups", False)
    return replace(scheme, reordered=reordered and scheme.groupsize != PER_CHANNEL)


def _auto_round(settings: Section, layer: str) -> Scheme:
    """It holds GPTQ's or AWQ's tensors. extra_config has layers' names, and patterns."""
    extra = settings.section("extra_config")
    patterns = (
        it
        for it in extra.values
        if not _PLAIN_NAME.fullmatch(it) and extra.pattern(it).search(layer)
    )
    own = extra.section(layer if layer in extra.values else next(patterns, ""))
    blocks = settings.values.get("block_name_to_quantize")
    if isinstance(blocks, str):
        is_inside = layer.startswith(tuple(it.strip() for it in blocks.split(",")))
    else:
        is_inside = layer != "lm_head"
    settings = Section(settings.values | own.values, settings.source)
    bits = settings.get("bits", 4)
    if bits >= 16 or not (own or is_inside):
        return UNQUANTIZED
    if settings.values.get("rotation_config") or settings.values.get("spinquant_config"):
        return unsupported("it rotates activations at run time; export it with no rotation")
    packing = settings.get("packing_format", "auto_round:auto_gptq")
    kind = settings.get("data_type", "int")
    if packing not in _AUTO_ROUND_LAYOUTS or not kind.startswith("int"):
        return unsupported(
            f"its weights are {excerpt(kind)}, packed as {excerpt(packing)}; "
            "int4 is read, in GPTQ's or AWQ's packing"
        )
    groupsize, asymmetric = settings.get("group_size", 128), not settings.get("sym", True)
    return _int4(_AUTO_ROUND_LAYOUTS[packing], bits, groupsize, asymmetric)


def _modelopt(settings: Section, layer: str) -> Scheme:
    if by_layer := settings.section("quantized_layers"):
        owners = (it for it in by_layer.values if f"{layer}.".startswith(f"{it}."))
        if not (settings := by_layer.section(max(owners, key=len, default=""))):
            return UNQUANTIZED
    algorithm = settings.get("quant_algo", "")
    if algorithm == "MIXED_PRECISION":
        return _deepseek_w4afp8(settings, layer)
    if algorithm not in ("W4A8_AWQ", "W4A16_AWQ") or settings.get("has_zero_point", False):
        return unsupported(
            f"its quant_algo is {excerpt(algorithm)}; "
            "W4A8_AWQ and W4A16_AWQ are read, without zero points"
        )
    scheme = _int4("modelopt", 4, settings.get("group_size", 128))
    return replace(scheme, static_x=algorithm == "W4A8_AWQ")


def _deepseek_w4afp8(settings: Section, layer: str) -> Scheme:
    if not _ROUTED_EXPERT.search(layer):
        return Scheme("fp8_block")
    return replace(_int4("deepseek_w4afp8", 4, settings.get("group_size", 128)), static_x=True)


def _ernie(settings: Section, layer: str) -> Scheme:
    is_expert = _ROUTED_EXPERT.search(layer)
    kind = settings.get("moe_quant_type" if is_expert else "dense_quant_type", "")
    if not kind:
        return UNQUANTIZED
    if kind == "block_wise_fp8":
        return Scheme("fp8_block")
    if not is_expert or kind not in _ERNIE_LAYOUTS:
        return unsupported(f"it is quantised as {excerpt(kind)}; w4afp8 and w4a8 experts are read")
    rotation = settings.get("hadamard_block_size", 128)
    if rotation < 1 or rotation & (rotation - 1):
        raise settings.bad("hadamard_block_size", "a power of two")
    return Scheme(
        _ERNIE_LAYOUTS[kind] if settings.get("is_permuted", True) else "ernie_plain",
        groupsize=128 if kind == "w4afp8" else PER_CHANNEL,  # The usual; only the tensors tell.
        static_x=not settings.get("moe_dynamic_quant", False),
        hadamard_block_size=rotation if layer.endswith("down_proj") else 0,
    )


def _fp8(settings: Section, layer: str) -> Scheme:
    if settings.get("expert_dtype", "") == "fp4" and _ROUTED_EXPERT.search(layer):
        return Scheme("mxfp4")
    return _fp8_block(settings.get("weight_block_size", []))


def _fp8_block(block: list[int]) -> Scheme:
    if block == [FP8_BLOCK, FP8_BLOCK]:
        return Scheme("fp8_block")
    scaling = f"in blocks of {excerpt(block)}" if block else "per tensor or channel"
    return unsupported(f"its fp8 weights are scaled {scaling}; blocks of 128 x 128 are read")


def _mxfp4(settings: Section, layer: str) -> Scheme:
    return Scheme("mxfp4") if _ROUTED_EXPERT.search(layer) else UNQUANTIZED


_METHODS: dict[str, Callable[[Section, str], Scheme]] = {
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "modelopt": _modelopt,
    "w4afp8": _deepseek_w4afp8,
    "ernie": _ernie,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}
