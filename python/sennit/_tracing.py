"""Tells a call that torch is tracing from one that may go straight to the extension."""

import sys


def is_traced(first: object) -> bool:
    """Whether a call with this first tensor must go through `sennit.operators`.

    It must under torch.compile, and under any dispatch mode: fake tensors, make_fx, torch.export
    and selective checkpointing. Other calls are spared the dispatcher.
    """
    torch = sys.modules.get("torch") if hasattr(first, "requires_grad_") else None
    return torch is not None and (
        torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0
    )


def is_compiling() -> bool:
    """Whether torch.compile is reading this code."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and compiler.is_dynamo_compiling()
