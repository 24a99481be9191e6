"""Every call of ours that one rank of a served model makes.

`tune`, `verify`, `ensure_tuned` and the release script share this plan.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from paddle_tune import _core
from paddle_tune.errors import InputError, excerpt
from paddle_tune.models import Layer, Model
from paddle_tune.models.fields import Fields
from paddle_tune.models.variants import checkpoint_of, rank_layers
from paddle_tune.tuning import registry
from paddle_tune.tuning.blocks.plan import Block
from paddle_tune.tuning.op import Call, Op, Shape
from paddle_tune.tuning.workloads.gemm import GemmOp
from paddle_tune.weights import Format

if TYPE_CHECKING:
    from paddle_tune.checkpoint import Checkpoint, Variant

SERVERS = "vllm", "fastdeploy", "transformers"
INPUT_FORMATS = "16bit", "fp8"
QUANTIZATIONS = "wint4", "wint8", "w4afp8", "block_wise_fp8"  # FastDeploy's settings.
WEIGHT_FORMATS = tuple(dict.fromkeys(it.weight_format for it in _core.PACKINGS.values()))


class Weights(NamedTuple):
    """As `quantize` takes them. None is the format's usual choice."""

    format: str
    groupsize: int | None = None
    zero_points: bool = False
    input_format: str | None = None

    @classmethod
    def named(cls, name: str | None, groupsize: int | None, zero_points: bool) -> "Weights | None":
        """None unless one of these flags is given."""
        is_given = name or groupsize is not None or zero_points
        return cls(name or "int4", groupsize, bool(zero_points)) if is_given else None

    def ops(self) -> list[GemmOp]:
        """One for each row layout."""
        format = Format.of(self.format, self.input_format, self.groupsize, self.zero_points)
        wanted = GemmOp(format.packing, format.groupsize, format.zero_points)
        return [op for op in GemmOp.variants() if replace(op, layout="dense") == wanted]

    def variant(self) -> "Variant":
        from paddle_tune.checkpoint import Variant  # Slow to import.

        groupsize = self.ops()[0].groupsize
        return Variant(self.format, groupsize, self.zero_points)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Serving:
    """How a model is run. Without a server, the plan covers all of them."""

    tp: int = 1
    ep: int = 1
    server: str | None = None
    input_format: str | None = None
    quantization: str | None = None
    weights: Weights | None = None  # For every layer, whatever the checkpoint says.
    experts: int | None = None  # On this rank.
    unfused: bool = False
    layouts: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, known in (
            ("server", SERVERS),
            ("input_format", INPUT_FORMATS),
            ("quantization", QUANTIZATIONS),
        ):
            if (value := getattr(self, name)) not in (None, *known):
                raise InputError(f"{name} is {excerpt(value)}; use {', '.join(known)}")
        known_layouts = list(dict.fromkeys(op.layout for op in registry.variants()))
        if unknown := [it for it in self.layouts or () if it not in known_layouts]:
            raise InputError(f"the layout is {excerpt(unknown[0])}; use {', '.join(known_layouts)}")
        if self.quantization and self.server not in (None, "fastdeploy"):
            raise InputError(
                f"--quantization is FastDeploy's setting; for {self.server} use --weight-format"
            )
        if self.quantization and (self.weights or self.input_format):
            raise InputError(
                f"--quantization {self.quantization} decides the formats; drop the other flags "
                "that name one"
            )
        if self.server == "transformers" and (self.tp, self.ep) != (1, 1):
            raise InputError("a transformers model is not split; drop --tp and --ep")

    @property
    def is_fastdeploy(self) -> bool:
        return self.server == "fastdeploy" or bool(self.quantization)

    def fusings(self) -> list[bool]:
        """The values of `unfused` that occur. In transformers, it depends on the family."""
        if self.unfused:
            return [True]
        may_be_transformers = self.server in (None, "transformers") and not self.is_fastdeploy
        return [False, True] if may_be_transformers and (self.tp, self.ep) == (1, 1) else [False]

    def uses(self, op: Op) -> bool:
        """Whether the server calls this row layout."""
        if self.layouts:
            return op.layout in self.layouts
        if op.layout == "dense" or not (self.server or self.quantization):
            return True
        if not self.is_fastdeploy:
            return op.layout == "offsets"
        sorted_rows = "contiguous" if op.format == "fp8_block" else "offsets"
        return op.layout == sorted_rows or (op.layout == "masked" and self.ep > 1)

    def runs_in_block(self, op: Op) -> bool:
        """With expert parallelism, FastDeploy's experts get the rows of every rank's batch."""
        exchanges_rows = self.is_fastdeploy and self.ep > 1
        return op.layout == "dense" or (op.layout == "offsets" and not exchanges_rows)


def check_unmixed(names_serving: bool, of_fp8int4: Mapping[str, object]) -> None:
    if names_serving and (clash := next((name for name, it in of_fp8int4.items() if it), None)):
        raise InputError(
            f"--{clash.replace('_', '-')} chooses ops itself, so it cannot go with --for, "
            "--input-format, --quantization, --weight-format or --layout"
        )


class Plan(NamedTuple):
    calls: list[Call]  # Each shape once.
    notes: list[str]  # What was assumed or left out.
    layers: list[Layer]  # Unfused, if that form is among those planned.
    block: Block  # Fused, if that form is among those planned.

    @property
    def shapes(self) -> list[Shape]:
        return [call.shape for call in self.calls]


def is_quantised(model: Model, checkpoint: "Checkpoint | None" = None) -> bool:
    """Whether the checkpoint holds a layer that one of our ops runs as it is."""
    stored = [layer for layer in rank_layers(model, checkpoint=checkpoint) if layer.variant]
    return any(op.format and op.serves(it) for op in registry.variants() for it in stored)


def plan_serving(model: Model, serving: Serving, checkpoint: "Checkpoint | None" = None) -> Plan:
    """Raises InputError if the model would make no call of ours."""
    notes: list[str] = []
    skipped: list[str] = []
    calls: dict[Shape, Call] = {}
    in_block: dict[str, Shape] = {}
    override = serving.weights.variant() if serving.weights else None
    if override is None:  # With one, settings that cannot be read are no error.
        checkpoint = checkpoint or checkpoint_of(model)
    for unfused in serving.fusings():
        layers = rank_layers(
            model,
            serving.tp,
            serving.ep,
            experts=serving.experts,
            unfused=unfused,
            override=override,
            notify=(lambda note: None) if calls else notes.append,
            checkpoint=checkpoint,
        )
        for layer in (it for it in layers if it.kind in ("dense", "expert")):
            if layer.variant and layer.variant.format == "unquantized":
                continue
            if not layer.supported:
                skipped.append(layer.problem)
                continue
            ops = [op for it in _weights_of(layer, model, serving, notes) for op in it.ops()]
            for op in (it for it in ops if layer.kind in it.kinds and serving.uses(it)):
                shape = Shape(op.with_counts_of(layer).name, layer.n, layer.k)
                if reason := _core.why_unsupported(*shape):
                    skipped.append(f"layer {layer.name}: {reason}")
                else:
                    calls.setdefault(shape, Call(layer.name, shape))
                    if unfused == serving.fusings()[0] and serving.runs_in_block(op):
                        in_block = dict.fromkeys(layer.name.split("+"), shape) | in_block
    if not calls:
        reason = skipped[0] if skipped else "none is quantised, or has these row layouts"
        raise InputError(f"the model has no layer to tune: {reason}")
    notes += [f"skipping a layer: {reason}" for reason in skipped]
    weights = (model.unfused() if serving.unfused else model).weights
    in_block = {it.name: in_block[it.name] for it in weights if it.name in in_block}
    server = "fastdeploy" if serving.is_fastdeploy else serving.server
    block = Block.of(in_block, server, model.experts_per_token, serving.ep)
    return Plan(list(calls.values()), list(dict.fromkeys(notes)), layers, block)


def _weights_of(layer: Layer, model: Model, serving: Serving, notes: list[str]) -> list[Weights]:
    if serving.weights:
        return [serving.weights._replace(input_format=serving.input_format)]
    if stored := layer.variant:
        if serving.quantization:
            notes.append("the checkpoint is quantised, so FastDeploy ignores --quantization")
        input_format = serving.input_format or stored.input_format
        return [Weights(stored.format, stored.groupsize, stored.zero_points, input_format)]
    if serving.is_fastdeploy:
        return _quantized_by_fastdeploy(layer, model, serving.quantization)
    notes.append(
        "the checkpoint is not quantised, so this takes quantize's default, int4 in groups of 128; "
        "--weight-format, --groupsize and --quantization name another"
    )
    return [Weights("int4", input_format=serving.input_format)]


def _quantized_by_fastdeploy(layer: Layer, model: Model, quantization: str | None) -> list[Weights]:
    is_expert = layer.kind == "expert"
    if quantization is None:
        raise InputError(
            "the checkpoint is not quantised; give the server's --quantization: "
            + ", ".join(QUANTIZATIONS)
        )
    if quantization == "w4afp8" and is_expert:
        return [Weights("int4", 128, input_format="fp8")]
    if quantization in ("w4afp8", "block_wise_fp8"):
        return [Weights("fp8_block")]
    is_ernie = "ernie" in str(Fields(model.config).find("model_type"))
    has_4_bits = quantization == "wint4" and (is_expert or not is_ernie)
    groupsizes = [-1]
    # It takes groups where it would run Machete, which also depends on the card and FD_USE_MACHETE.
    if not is_expert and layer.k % 64 == 0 and layer.n % 128 == 0:
        groupsizes.insert(0, 64 if layer.k % 128 else 128)
    return [Weights("int4" if has_4_bits else "int8", size) for size in groupsizes]
