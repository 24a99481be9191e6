"""FLAGS_fastdeploy_op_configs=tune: a call tunes its cell first, if that has no entry."""

from paddle_tune import _core, runtime
from paddle_tune.ops._paddle import Tensor, is_capturing, paddle


def may_tune(data: Tensor, config: str | None) -> bool:
    """Applies the environment, as every GEMM call must, and says whether this one may tune."""
    return runtime.refresh() and not config and paddle.in_dynamic_mode() and not is_capturing(data)


def tune_if_new(op: str, m: int, n: int, k: int, data: Tensor, dtype: str = "bfloat16") -> None:
    """Leaves an unsupported shape to the op, whose error names the argument."""
    device = data.place.gpu_device_id() if data.place.is_gpu_place() else _core.CPU
    if 0 in data.shape or _core.why_unsupported(op, n, k, device) is not None:
        return
    if _core.table_config(op, m, n, k, device) is None:
        from paddle_tune.tuning import tune_cell  # Serving does not pay for this import.

        tune_cell(op, m, n, k, device, runtime.TUNE_FILE, dtype)
