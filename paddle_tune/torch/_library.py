"""Registers the core's ops as `torch.ops.paddle_tune`, and chooses how a call reaches them."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import (
    _after_autograd_keyset,
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_dynamo_compiling

from paddle_tune import _core
from paddle_tune.frontend.arguments import ARGUMENTS, Checks
from paddle_tune.frontend.calls import caller
from paddle_tune.torch._fakes import fake_outputs
from paddle_tune.torch._kernels import TORCH

_SCHEMA_TYPES = {
    "tensor": "Tensor",
    "optional": "Tensor?",
    "written": "Tensor(a!)",
    "bool": "bool",
    "int": "int",
    "float": "float",
    "sizes": "int[]",
    "text": "str",
    "dtype": "str",
    "config": "str",
}
_MAY_BE_SYMBOLIC = "expected_m"  # Callers work it out from the number of tokens.
_ORDINARY_TYPES = frozenset(
    [torch.Tensor, torch.nn.Parameter, torch.dtype, type(None), bool, int, float, str, list]
)
_LIBRARY = torch.library.Library("paddle_tune", "DEF")
_call_directly = caller(TORCH)
# Torch asks which module registers an op, and `inspect` would look through a server's thousands.
inspect.modulesbyfile.setdefault(__file__, __name__)


def _as_result(outputs: list[torch.Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _as_list(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result or ())


@torch.library.custom_op("paddle_tune::no_gradient", mutates_args=())  # type: ignore[untyped-decorator]
def _no_gradient(gradients: list[torch.Tensor], op: str) -> torch.Tensor:
    """An op, so that it raises when a compiled backward pass runs, and not when it is traced."""
    raise RuntimeError(
        f"backward() reached paddle_tune's {op}, which is for inference and has no gradient; "
        "detach() its inputs, or call it under no_grad()"
    )


_no_gradient.register_fake(lambda gradients, op: gradients[0].new_empty((), dtype=torch.float32))


class _RefusingBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(op: str, *given: Any) -> tuple[torch.Tensor, ...]:
        return *_as_list(_REGISTERED[op](*given)), *_written(op, given)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.op, *given = inputs
        ctx.mark_dirty(*_written(ctx.op, given))
        ctx.inputs = [
            (it.shape, it.dtype) if getattr(it, "requires_grad", False) else None for it in inputs
        ]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        never = _no_gradient([it for it in gradients if it is not None], ctx.op)
        return tuple(it and never.to(it[1]).expand(it[0]) for it in ctx.inputs)


def _written(op: str, given: Sequence[Any]) -> list[torch.Tensor]:
    return [it for it, (_, kind, _) in zip(given, ARGUMENTS[op], strict=True) if kind == "written"]


def _register(op: str, outputs: int) -> Any:
    parameters = ", ".join(
        f"{'SymInt' if name == _MAY_BE_SYMBOLIC else _SCHEMA_TYPES[kind]} {name}"
        for name, kind, _ in ARGUMENTS[op]
    )
    schema = f"{op}({parameters}) -> ({', '.join(['Tensor'] * outputs)})"
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(
        op, lambda *given: _as_result(_call_directly(op, *given)), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(
        f"paddle_tune::{op}", lambda *given: _as_result(fake_outputs(op, given)), lib=_LIBRARY
    )
    registered: Any = getattr(torch.ops.paddle_tune, op).default

    def with_autograd(keys: Any, *given: Any) -> Any:
        if torch.is_grad_enabled() and _any_requires_grad(*given):
            return _as_result(list(_RefusingBackward.apply(op, *given)[:outputs]))
        return registered.redispatch(keys & _after_autograd_keyset, *given)

    _LIBRARY.impl(op, with_autograd, "Autograd", with_keyset=True)
    return registered


_REGISTERED = {op: _register(op, len(it.outputs)) for op, it in _core.OPS.items() if it.in_paddle}


class _TracedChecks(Checks):
    """Leaves a number as it is, since converting a symbolic one would fix its value."""

    def integer(self, name: str, value: int) -> int:
        return value if type(value) in (int, torch.SymInt) else super().integer(name, value)

    def host_float(self, name: str, value: Any) -> Any:
        return value if type(value) in (int, float) else super().host_float(name, value)


_traced_checks = _TracedChecks(TORCH)


def call(op: str, *given: Any) -> list[torch.Tensor]:
    """Skips the dispatcher, which would double the host time, unless something needs to see it."""
    if not (
        is_dynamo_compiling()
        or not _ORDINARY_TYPES.issuperset(map(type, given))
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or (torch.is_grad_enabled() and _any_requires_grad(*given))
    ):
        return _call_directly(op, *given)
    return _as_list(_REGISTERED[op](*_traced_checks.arguments(op, given)))
