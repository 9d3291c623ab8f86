"""What a call needs to know of torch's modes, without importing torch."""

from typing import Any

from .. import _native
from . import dynamo


def _torch_of(first: object) -> Any:
    if not hasattr(first, "requires_grad_"):
        return None
    import torch  # Not from `sys.modules`, which the compiler would walk while it changes.

    return torch


def is_traced(first: Any) -> bool:
    """Whether a call with this first tensor must go through an operator, as nothing is computed yet
    or a tracer must see it.

    That holds for meta tensors, and under torch.compile, torch.jit.trace and any dispatch mode:
    fake tensors, make_fx, torch.export and selective checkpointing.
    """
    if not dynamo.is_compiling() and _native.is_left_alone(first, False):
        return False
    torch = _torch_of(first)
    if torch is None:
        return False
    core = torch._C
    return bool(
        torch.compiler.is_dynamo_compiling()
        or core._len_torch_dispatch_stack()
        or getattr(core, "_is_tracing", bool)()
        or first.is_meta
        or (
            core._is_torch_function_mode_enabled()
            and core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch)
        )
    )


def records_gradients(first: Any) -> bool:
    """Whether this is a torch tensor and autograd is on."""
    torch = _torch_of(first)
    return torch is not None and bool(torch.is_grad_enabled())


def autocast_dtype(first: Any) -> Any:
    """The dtype to which autocast now lowers tensors on this one's device, or None."""
    if not dynamo.is_compiling() and _native.is_left_alone(first, True):
        return None
    torch = _torch_of(first)
    if torch is None or not (first.is_cuda or first.is_cpu):
        return None
    kind = "cuda" if first.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
