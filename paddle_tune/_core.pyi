"""The core library. A device is -1 for the CPU, else a CUDA ordinal."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, final

CPU: int
LADDER: tuple[int, ...]

class UntunedError(RuntimeError):
    """Strict mode met a key with no usable entry."""

class ConfigWarning(UserWarning):
    """An entry of the op-config file cannot be used, so the heuristic is."""

# Tensors

@final
class Tensor:
    """A view of memory that `owner` keeps alive. Strides count elements."""

    def __init__(
        self,
        pointer: int,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        device: int = -1,
        owner: object = None,
    ) -> None: ...
    @property
    def pointer(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def device(self) -> int: ...

class _SupportsDLPack(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...

_TensorLike: TypeAlias = Tensor | _SupportsDLPack

def view(tensor: _TensorLike) -> Tensor:
    """Converts once what an op would convert at each call. NumPy arrays may hold ml_dtypes."""

# Ops. Each has a schema in its folder of csrc/ops, and a function here that is made from it. That
# takes the schema's tensors, outputs and attributes in their order or by name, then `stream`,
# `workspace` (any tensor, as bytes) and, if the op is tuned, `config`.

_Function: TypeAlias = Callable[..., None]
_Result = TypeVar("_Result")

fp8fp4_gemm: _Function
fp8fp4_grouped_gemm: _Function
fp8fp4_grouped_gemm_masked: _Function
fp8int4_gemm: _Function
fp8int4_grouped_gemm: _Function
fp8int4_grouped_gemm_masked: _Function
fp8int4_rounded_gemm: _Function
fp8_gemm: _Function
fp8_grouped_gemm_contiguous: _Function
fp8_grouped_gemm_masked: _Function
fp8_grouped_gemm_offsets: _Function
gather_rows: _Function
matmul: _Function
mixed_mm: _Function
moe: _Function
pack_int4: _Function
pack_mxfp4: _Function
quantize_fp8: _Function
quantize_fp8_blocks: _Function
quantize_int4: _Function
quantize_int4_mse: _Function
round_int4: _Function
swiglu_fp8: _Function
unpack_int4: _Function

# A weight, W, is (codes, scale, group_scales or None, zero_points or None), as Packing.parts says,
# and comes with the name of its packing and its groupsize. Stored flat codes, [...,N/2,K], do too.

quantized_gemm: _Function
"""x is 16-bit. Weights for fp8 x also take float32, or e4m3 with its x_scale. `layout` is "dense",
or "offsets" or "masked" with their `routing`."""
quantized_mlp: _Function
"""Likewise. `gate` is "silu", "gelu" or "gelu_tanh"."""
quantized_moe: _Function

round_weight: _Function
"""Floats [K,N] on any device to pack_weight's elements and scales, as quantize_weight rounds."""
pack_codes: _Function
"""pack_weight's elements, in uint8 and on any device, to its codes."""

# These run on the host, and take any strides but in W. A tensor of shape [0] is an absent one.

quantize_weight: _Function
"""Floats [...,K,N] to W, by the method "absmax" or "mse"."""
pack_weight: _Function
"""To W from w[k,n] = (elements[n,k] - zero_points[n,g]) * scales[n,g] * channel_scale[n].

`elements` is uint8 or int32 with bits packed along K from the lowest, where integers are stored
plus 8 or 128; or int8 or float8_e4m3fn with one value each. `scales` is a float, or e8m0 in uint8.
`zero_points` is uint8 in the elements' stored units; int4_fp8 also takes floats to add to weights.
"""
pack_scales: _Function
"""As pack_weight, but without the codes. It reads only the shape of the elements."""
unpack_weight: _Function
"""W to the tensors that pack_weight takes."""
dequantize_weight: _Function
"""W to float32 [...,K,N]."""

@final
class Packing:
    """A weight format, packed for one input format."""

    name: str
    weight_format: str
    input_format: str  # "16bit" or "fp8"
    element: str  # "int4", "int8", "e2m1" or "e4m3"
    bits: int
    version: int
    groupsizes: tuple[int, ...]  # The usual one first; -1 is one scale a channel.
    zero_point_groupsizes: tuple[int, ...]
    layouts: tuple[str, ...]
    k_multiple: int
    lossy: bool
    packs_codes_apart: bool  # By pack_codes and pack_scales.

    def parts(
        self, shape: Sequence[int], groupsize: int, zero_points: bool = False
    ) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each tensor of a weight (K, N) or (E, K, N).

        int4_fp8 also takes its scale and zero points in float16 or bfloat16.
        """

    def shape_of(self, codes_shape: Sequence[int]) -> tuple[int, ...]: ...

PACKINGS: dict[str, Packing]  # Of two with the same two formats, the first is the default.

@final
class Op:
    """An op as a framework calls it."""

    name: str
    tuned: bool  # It takes a config.
    looks_up_configs: bool  # Also true of `moe`, which is made of tuned ops.
    in_paddle: bool
    on_host: bool  # It takes only tensors on the CPU.
    # The name, the type and any choice of dtypes: of each input, each attribute, and a config.
    arguments: list[tuple[str, str, tuple[str, ...]]]
    outputs: list[str]

    def infer(self, arguments: Sequence[Any]) -> list[tuple[list[int], str]]:
        """The outputs' shapes and dtypes, from such pairs for the tensors. -1 is unknown."""

    def shortcut(
        self, tensor_types: tuple[type, ...]
    ) -> Callable[[tuple[Any, ...]], tuple[Any, ...] | None]:
        """A quick test of arguments. It gives None unless they need no conversion and no error."""

    def apply(
        self,
        arguments: Sequence[Any],
        allocate: Callable[[list[int], str], _Result],
        stream: int = 0,
    ) -> list[_Result]:
        """Gives the outputs. `allocate(shape, dtype)` makes them, and any workspace."""

OPS: dict[str, Op]

def direct_caller(
    entry: int, ops: dict[str, Op], fallback: Callable[..., list[Any]]
) -> Callable[..., list[Any]]:
    """Gives call(name, *arguments), through the address of a binding's `DirectEntry`.

    `fallback` gets the calls that the binding leaves alone. See csrc/bindings/direct_call.h.
    """

# Devices and the build

class DeviceInfo(TypedDict):
    name: str
    compute_capability: int
    processors: int
    shared_bytes_per_block: int
    shared_bytes_per_processor: int
    l2_bytes: int
    memory_bytes: int
    clock_hz: float
    memory_bytes_per_second: float
    tensor_rate: float  # As a share of its generation's. A description may leave it out.

class BuildInfo(TypedDict):
    cuda: str | None
    cuda_archs: list[int]  # Empty unless the build was limited to these.
    compiler: str
    kernel_version: str
    cpu_instructions: str

def device_info(device: int) -> DeviceInfo: ...
def gpu_count() -> int: ...
def why_no_gpu() -> str: ...
def driver_version() -> str | None: ...
def cublaslt_version() -> int:
    """Of the cuBLASLt that GPU calls use, which this loads if need be; 0 if there is none."""

def is_capturing(device: int, stream: int) -> bool: ...
def build_info() -> BuildInfo: ...

# Keys. `op` is a key's op part. A device may also be described, and need not be present then.

_Device: TypeAlias = int | DeviceInfo

def bucket(m: int) -> int: ...
def m_range_ends(m: int) -> list[int]:
    """The last M of each M range of M's bucket. An untuned call chooses for its M range."""

def gemm_op(
    packing: str,
    groupsize: int,
    zero_points: bool = False,
    layout: str = "dense",
    experts: int = 1,
    fast_accum: bool = False,
) -> str: ...
def parse_gemm_op(op: str) -> dict[str, Any] | None:
    """The arguments of `gemm_op` that give this text."""

def fp8_block_m(layout: str, rows: int, groups: int = 1, expected_m: int = 0) -> int:
    """The M that a call with these rows (masked: of one group) looks up."""

def offsets_key_m(rows: int, experts: int) -> int:
    """The M that a call with offsets looks up: its rows for every 64 experts."""

def offsets_key_rows(m: int, experts: int) -> int:
    """The most rows that give this M."""

def moe_chunk_tokens(tokens: int, top_k: int) -> int:
    """`moe` takes this many tokens at once, and looks up its keys for top_k rows of each."""

def moe_workspace_bytes(
    tokens: int,
    top_k: int,
    hidden: int,
    intermediate: int,
    experts: int,
    groupsize: int = -1,
    zero_points: bool = False,
) -> int:
    """The most that `moe` needs, on any device and with any configs."""

def matmul_op(
    dtype: str, transposed: bool = False, bias: str = "none", tf32: bool = False
) -> str: ...
def mixed_mm_op(dtype: str, transposed: bool = False) -> str: ...
def gather_rows_op(index_dtype: str) -> str:
    """In this op's keys M counts indices, N is the bytes of a row and K is 1."""

def why_unsupported(op: str, n: int, k: int, device: _Device | None = None) -> str | None:
    """Why the op is unknown, or cannot take this shape or device. The rest raise it."""

def candidates(op: str, m: int, n: int, k: int, device: _Device) -> list[tuple[str, float]]:
    """Configs with their predicted microseconds at M's bucket limit, best first."""

def heuristic(op: str, m: int, n: int, k: int, device: _Device) -> str: ...
def ranking(op: str, m: int, n: int, k: int, device: _Device) -> list[tuple[str, float]]:
    """As `candidates`, but for M's own M range."""

def untuned_config(op: str, m: int, n: int, k: int, device: _Device) -> str:
    """The first of `ranking`, which a call with no entry runs."""

def predictions(
    op: str, m: int, n: int, k: int, device: _Device, configs: Sequence[str]
) -> list[float]:
    """The predicted microseconds of usable configs, at this very M."""

def last_bucket(op: str, m: int, n: int, k: int, device: _Device) -> int:
    """Where the op's ladder ends. A key past it that has no entry takes the highest one below."""

def lowest_stand_in(op: str, m: int, n: int, k: int, device: _Device) -> int:
    """The lowest bucket limit that such a key may take."""

def why_unusable(op: str, m: int, n: int, k: int, device: _Device, config: str) -> str | None: ...
def workspace_bytes(op: str, m: int, n: int, k: int, device: _Device, config: str) -> int: ...
def parse_config(config: str) -> tuple[str, dict[str, int]]: ...

# The learned heuristic. csrc/core/model.h explains it.

FEATURES: tuple[str, ...]

@final
class Model:
    def __init__(
        self,
        corrections: dict[str, list[float]],
        features: list[str],
        node_features: list[int],
        node_values: list[float],
    ) -> None: ...

def set_models(models: dict[tuple[str, int], Model]) -> None:
    """Replaces the models. Each serves one variant on one compute capability."""

def variant(op: str, m: int, n: int, k: int, device: _Device) -> str: ...
def traits(config: str) -> list[str]: ...
def cost_terms(
    op: str, m: int, n: int, k: int, device: _Device, config: str
) -> tuple[float, float, float, float, float]:
    """The cost model's microseconds for compute, memory, cache and overhead, and its total."""

def features(
    op: str, m: int, n: int, k: int, device: _Device, config: str, model: Model
) -> list[float]: ...
def predict(
    op: str, m: int, n: int, k: int, device: _Device, config: str, model: Model
) -> float: ...

# The table. Use it through paddle_tune.runtime.

def set_table(entries: Iterable[tuple[str, str, str]]) -> None:
    """Replaces the table by (key, device name, config) entries, of which later ones win."""

def add_entries(entries: Iterable[tuple[str, str, str]]) -> None: ...
def table_config(op: str, m: int, n: int, k: int, device: int) -> str | None:
    """The table's config for this very M, if this device can use its entry. Counts nothing."""

def set_strict(strict: bool) -> None: ...
def stop_at_miss(
    call: Callable[[], _Result],
) -> tuple[_Result | None, tuple[str, int, int, int, int] | None]:
    """The call's result, or else the first (op, m, n, k, device) that it found no entry for."""

def counters() -> dict[str, int]: ...
def reset_counters() -> None: ...
def missed_keys() -> list[tuple[str, str]]:
    """Each (key, device name) that has missed, once."""

def refresh() -> None:
    """Tells the runtime of waiting news, and of each of its variables that has changed."""

def forget_environment() -> None:
    """Has the next refresh() report every variable."""

def take_news() -> tuple[list[str], list[tuple[str, str]]]:
    """The warnings and missed keys since the last call."""

# The tuner's workbench: see csrc/core/measure/workbench.h.

@final
class Recording: ...

@final
class Workbench:
    def __init__(self, device: int, /) -> None: ...
    @property
    def stream(self) -> int: ...
    @property
    def bus_id(self) -> str: ...
    def free_bytes(self) -> int: ...
    def allocate(self, size: int, /) -> int: ...
    def fill(
        self,
        address: int,
        count: int,
        dtype: str,
        seed: int,
        low: float,
        high: float,
        /,
    ) -> None: ...
    def poison(self, address: int, count: int, /) -> None: ...
    def count_poisoned(self, address: int, count: int, /) -> int: ...
    def read(self, addresses: Sequence[int], size_of_each: int, /) -> bytes: ...
    def write(self, address: int, data: bytes, /) -> None: ...
    def copy(self, to: int, source: int, size: int, /) -> None: ...
    def record(self, calls: Callable[[], object], /) -> Recording: ...
    def replay(self, recording: Recording, /) -> None: ...
    def finish(self) -> list[float]: ...
