"""A checkpoint's folder: its settings, and which layers its tensors hold."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from paddle_tune.checkpoint.layouts import LAYOUTS, Matrix
from paddle_tune.checkpoint.layouts.floats import StackedMxfp4
from paddle_tune.checkpoint.quantization import Quantization
from paddle_tune.checkpoint.scheme import UNQUANTIZED, Scheme, Variant
from paddle_tune.checkpoint.section import Section
from paddle_tune.checkpoint.tensors import FLOATS, TensorFiles, read_object
from paddle_tune.errors import InputError, excerpt
from paddle_tune.store.files import StrPath

# Where multimodal models keep their language model, outermost first.
_NESTS = ("thinker_config", "llm_config", "language_config", "text_config")

_WEIGHT = re.compile(
    r"(.+)(?:\.(?:weight|weight_packed|qweight|quant_weight)|[._]blocks)"
    r"|(.+\.experts\.(?:gate_up|down)_proj)"  # A stack, as transformers holds 16-bit experts.
)


class Checkpoint:
    """Keep one to read many layers: it parses the index and each shard's header once."""

    def __init__(self, path: StrPath) -> None:
        """`path` is the folder, or its config.json. A config of another name stands alone."""
        given = Path(path)
        if not given.exists():
            raise InputError(f"there is no checkpoint at {given}; download it, and give its folder")
        self.folder = given if given.is_dir() else given.parent
        self._stands_alone = not given.is_dir() and given.suffix != ".safetensors"
        self._stands_alone &= given.name != "config.json"
        config = given if self._stands_alone else self.folder / "config.json"
        self.config = Section(read_object(config) if config.exists() else {}, str(config))
        for nest in _NESTS:
            if isinstance(self.config.values.get(nest), dict):
                self.config.values |= self.config.section(nest).values
        self.quantization = Quantization(self.config, None if self._stands_alone else self.folder)
        self.tensors = TensorFiles(self.folder)

    @cached_property
    def has_tensors(self) -> bool:
        return not self._stands_alone and self.tensors.exist()

    @cached_property
    def layers(self) -> dict[str, str]:
        """The name of each module with a weight, and of the tensor that holds it."""
        matches = filter(None, map(_WEIGHT.fullmatch, self.tensors.homes))
        return {match[1] or match[2]: match[0] for match in matches}

    def variant(self, layer: str, k_share: int = 0) -> Variant:
        """From the layer's tensors where they can be read, and else from the settings alone.

        `k_share` is each rank's part of K where TP splits it.
        """
        return self.scheme(layer).variant(k_share)

    def scheme(self, layer: str) -> Scheme:
        with suppress(InputError):
            if self.has_tensors and layer in self.layers:
                return UNQUANTIZED if self._is_unquantized(layer) else self.matrix(layer).scheme
        return UNQUANTIZED if self.quantization.ignores(layer) else self.quantization.scheme(layer)

    def matrix(self, layer: str) -> Matrix:
        if layer not in self.layers:
            hint = suggestion(layer, self._names_like(layer))
            raise InputError(f"{self.folder} holds no such layer{hint}")
        if self._is_unquantized(layer):
            dtype = self.tensors.header(self.layers[layer]).dtype
            raise InputError(f"it is not quantised, but {dtype}; load it as an ordinary layer")
        if self.is_stack(layer):
            return StackedMxfp4(self.tensors, layer)
        scheme = self.quantization.scheme(layer)
        if scheme.layout not in LAYOUTS:
            raise InputError(
                scheme.problem
                or f"it is quantised, but no quantization_config in {self.config.source} says how"
            )
        return LAYOUTS[scheme.layout](self.tensors, layer, scheme)

    def is_stack(self, layer: str) -> bool:
        return self.layers.get(layer, "").endswith("blocks")

    def sizes(self) -> dict[str, tuple[int, int]]:
        """Each matrix's N and K, from the headers. Unquantised ones may be stored as [K,N]."""
        sizes: dict[str, tuple[int, int]] = {}
        known: dict[tuple[object, ...], tuple[int, int]] = {}  # Most layers repeat another.
        for layer, tensor in self.layers.items():
            dtype, shape, *_ = self.tensors.header(tensor)
            if len(shape) < 2:
                continue
            if dtype in FLOATS or dtype.startswith("F8"):
                sizes[layer] = shape[-2], shape[-1]
                continue
            if (key := (tensor.rsplit(".", 2)[-2], dtype, shape)) not in known:
                with naming(layer):
                    matrix = self.matrix(layer)
                known[key] = matrix.n, matrix.k
            sizes[layer] = known[key]
        return sizes

    def _is_unquantized(self, layer: str) -> bool:
        return self.tensors.header(self.layers[layer]).dtype in FLOATS

    def _names_like(self, layer: str) -> list[str]:
        """Those with the same numbers, which keeps the search short among many experts."""
        numbers = re.findall(r"\d+", layer)
        return [name for name in self.layers if re.findall(r"\d+", name) == numbers]


def opened(checkpoint: Checkpoint | StrPath) -> Checkpoint:
    return checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)


def suggestion(name: str, names: Iterable[str]) -> str:
    close = get_close_matches(name, names, n=1)
    return f"; did you mean {excerpt(close[0], 200)}?" if close else ""


@contextmanager
def naming(*layers: str) -> Iterator[None]:
    """Puts the layers' names before the cause of an error."""
    try:
        yield
    except InputError as error:
        subject = "layer" if len(layers) == 1 else "layers"
        raise InputError(f"{subject} {', '.join(layers)}: {error}") from None
