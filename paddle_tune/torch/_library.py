"""Registers the core's ops as `torch.ops.paddle_tune`, and chooses how a call reaches them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_dynamo_compiling

from paddle_tune.frontend.arguments import ARGUMENTS, Checks
from paddle_tune.frontend.calls import caller
from paddle_tune.torch._fakes import RULES, fake_outputs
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


def _as_result(outputs: list[torch.Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _register(op: str, outputs: int) -> Callable[..., Any]:
    parameters = ", ".join(
        f"{'SymInt' if name == _MAY_BE_SYMBOLIC else _SCHEMA_TYPES[kind]} {name}"
        for name, kind, _ in ARGUMENTS[op]
    )
    schema = f"{op}({parameters}) -> ({', '.join(['Tensor'] * outputs)})"
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(
        op, lambda *given: _as_result(_call_directly(op, *given)), "CompositeExplicitAutograd"
    )
    _LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")  # Outputs have no gradient.
    torch.library.register_fake(
        f"paddle_tune::{op}", lambda *given: _as_result(fake_outputs(op, given)), lib=_LIBRARY
    )
    registered: Callable[..., Any] = getattr(torch.ops.paddle_tune, op).default
    return registered


_REGISTERED = {op: _register(op, outputs) for op, (outputs, _) in RULES.items()}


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
    ):
        return _call_directly(op, *given)
    result = _REGISTERED[op](*_traced_checks.arguments(op, given))
    return [result] if isinstance(result, torch.Tensor) else list(result or ())
