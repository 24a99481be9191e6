"""Every use of Paddle's private parts, each for something that it has no public way to do.

tests/paddle_ops/test_private.py has a test for each, which fails when Paddle changes it.
"""

import ctypes
import inspect
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from paddle_tune import _core
from paddle_tune.ops._paddle import LIBRARY, PREFIX, WRITTEN, Tensor, paddle

# Calling a custom op. Paddle's own generated wrappers are this call, and drop empty inputs.

dispatch: Callable[..., list[Tensor]] = paddle._C_ops._run_custom_op


def direct_caller(fallback: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """Like the eager `dispatch`, without its copy of every library's op descriptions."""
    entry = ctypes.cast(ctypes.CDLL(LIBRARY).paddle_tune_run_directly, ctypes.c_void_p).value
    assert entry
    return _core.direct_caller(entry, {PREFIX + it: _core.OPS[it] for it in WRITTEN}, fallback)


# Whether `to_static` is following the bytecode, when Paddle still says that it is eager.
is_simulating: Callable[[], bool] = paddle.base.dygraph.base.in_sot_simulation_mode

# Views. Those of a static program are copies, and only the op that made a value tells.

_VIEW_OP = re.compile(
    r"pd_op\.(as_strided|diagonal|expand|flatten|index_select_strided|reshape|share_data_"
    r"|(strided_)?slice|split(_with_num)?|(un)?squeeze|tensor_unfold|transpose|unbind|view_\w+)"
)


def memory_of(strided: Tensor) -> Tensor:
    """A flat view from a tensor's first element to its last. `paddle.as_strided` may refuse it."""
    steps = zip(strided.shape, strided.strides, strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps)
    return paddle._C_ops.as_strided(strided, [length], [1], strided.offset)


def transposed_from(value: Any) -> Any:
    """The matrix that a static program transposed to make this one, or None."""
    maker = value.get_defining_op()
    if maker and maker.name() == "pd_op.transpose" and maker.attrs()["perm"][0] in (1, -1):
        return maker.operand_source(0)
    return None


def viewing_op(value: Any) -> str | None:
    """The op by which a static program's value would, if run eagerly, share its memory."""
    maker = value.get_defining_op()
    if maker and maker.name() in ("builtin.split", "builtin.slice"):  # It takes a list apart.
        maker = maker.operand_source(0).get_defining_op()
    names = (op.name() for op in (maker, *value.all_used_ops()) if op)
    return next((it[1] for it in map(_VIEW_OP.fullmatch, names) if it), None)


# Saving. `paddle.jit.save` prunes every op whose results nothing reads, and does not know that a
# written operand is a result. Rebinding the operand instead would miss lists, branches and loops.

_WRITTEN_OPERANDS = {f"custom_op.{PREFIX}{op}": written for op, written in WRITTEN.items()}
_results_of = paddle.static.pir_io.get_real_op_outputs


def _written_by(op: Any) -> Iterator[Any]:
    yield from map(op.operand_source, _WRITTEN_OPERANDS.get(op.name().removesuffix("_"), ()))
    for block in op.blocks():
        for inner in block.ops:
            yield from _written_by(inner)


def keep_writing_ops() -> None:
    paddle.static.pir_io.get_real_op_outputs = lambda op: [*_results_of(op), *_written_by(op)]


class HookedLayer(paddle.nn.Layer):  # type: ignore[misc]
    """A layer that loads its own tensors, and that a cast of its parent leaves alone.

    Paddle has no hook for loading. A parent lists its sublayers' tensors, skips those that do not
    fit, and shows the state dict to none of them, so only its stack frame has that.
    """

    def _load(self, state_dict: Mapping[str, Any], prefix: str) -> set[str]:
        """Takes the layer's entries, and gives the names of the tensors that it has filled."""
        raise NotImplementedError

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        prefix, list_tensors = structured_name_prefix, super()._state_dict_impl
        loading = _arguments_of_running_load() if paddle.in_dynamic_mode() else None
        if loading is None:
            return list_tensors(destination, include_sublayers, prefix, *rest, **keywords)
        state = loading["state_dict"]
        if not loading["use_structured_name"]:
            own = self._buffers.items()
            state = {prefix + name: state.get(it.name) for name, it in own if it is not None}
        names = {prefix + name: it.name for name, it in self._buffers.items() if it is not None}
        filled = self._load(state, prefix)
        listed = list_tensors(destination, include_sublayers, prefix, *rest, **keywords)
        for key in (prefix + name for name in filled):
            if state.get(key) is None:
                del listed[key]  # An older version has no such entry.
            else:  # Paddle finds that it fits, and has nothing left to do.
                shape = state[key].shape
                listed[key] = SimpleNamespace(
                    name=names[key], shape=shape, set_value=lambda _: None
                )
        return listed

    def _apply(self, func: Any, device: Any, dtype: Any, *rest: Any, **keywords: Any) -> None:
        if device is not None:  # Layer.to(dtype=...) would cast the packed weights too.
            super()._apply(func, device, None, *rest, **keywords)


def _arguments_of_running_load() -> dict[str, Any] | None:
    """Those of the `set_state_dict` that is listing the calling layer's tensors, if one is."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame and frame.f_code.co_name == "_state_dict_impl":
        frame = frame.f_back
    is_load = frame and frame.f_code is inspect.unwrap(paddle.nn.Layer.set_state_dict).__code__
    return dict(frame.f_locals) if frame and is_load else None


def has_forward_hooks(linear: Any) -> bool:
    return bool(linear._forward_pre_hooks or linear._forward_post_hooks)


def builder_of(layer: Any) -> weakref.ref[Any] | None:
    """The layer that is making this one. Paddle keeps no link to a parent, but the stack tells."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_locals.get("self")
        if isinstance(module, paddle.nn.Layer) and module is not layer:
            return weakref.ref(module)
    return None
