"""Sets a `forward` on one module, in a form that can be copied, pickled and taken back."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from .._blocks import plain
from .._core.mode import is_invariant

# Takes the module, the forward that it had, and that one's arguments.
Forward = Callable[..., Any]

_REPLICATE = "_replicate_for_data_parallel"
# Set on a module whose forward is a kernel from the hub, which does the same arithmetic.
_HUB_KERNEL = "_kernel_repo"


class Replacement:
    """It keeps the signature, which `generate` and `Trainer` inspect.

    One that `stands_in` for the class's forward, and does not wrap it, yields if that is changed.
    """

    def __init__(self, module: nn.Module, function: Forward, stands_in: bool = False) -> None:
        self.original = type(module).forward if stands_in else None
        self.function: Forward | None = function
        slot = _slot(module)
        self.earlier = None if _is_transformers_own(module) else vars(module)[slot]
        self.install(module)
        setattr(module, _REPLICATE, functools.partial(_replicate, module))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def install(self, module: nn.Module) -> None:
        slot, forward = _slot(module), functools.partial(_run, module, self)
        functools.update_wrapper(forward, getattr(module, slot), ("__name__",), ())
        setattr(module, slot, forward)
        vars(module).pop(_HUB_KERNEL, None)

    def applies(self, module: nn.Module) -> bool:
        unchanged = self.original is None or type(module).forward is self.original
        return self.function is not None and unchanged

    def remove(self, module: nn.Module) -> None:
        """If another library has wrapped it since, it stays and does nothing."""
        self.function, slot = None, _slot(module)
        vars(module).pop(_REPLICATE, None)
        if replacement_of(module) is not self:
            return
        if self.earlier is None and slot == "forward":
            del vars(module)[slot]
        else:
            setattr(module, slot, self.earlier or MethodType(type(module).forward, module))


def replacement_of(module: nn.Module) -> Replacement | None:
    forward: Any = vars(module).get(_slot(module))
    return forward.args[1] if _is_ours(forward) else None


def is_wrapped(module: nn.Module) -> bool:
    """Whether others have set a `forward` on it that could change a decode step.

    accelerate's only turns autocast on, and TRL's passes on every call but those of its loss.
    """
    forward: Any = module.__dict__.get("forward")
    while forward is not None:
        if _is_ours(forward):
            forward = forward.args[1].earlier
            continue
        function = getattr(forward, "__func__", forward)
        if function is type(module).forward:
            break
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home in ("accelerate.utils.operations", "torch.amp.autocast_mode"):
            forward = function.__wrapped__
        elif home.startswith("trl.") and function.__code__.co_name == "_fused_forward":
            forward = inspect.getclosurevars(function).nonlocals.get("original_forward", object())
        else:
            return True
    return False


def has_own_forward(module: nn.Module) -> bool:
    """Whether the module runs other code than transformers wrote for it, apart from ours."""
    found = replacement_of(module)
    if not (found.earlier is None if found else _is_transformers_own(module)):
        return True
    return is_foreign(type(module).forward)


def is_foreign(function: Any) -> bool:
    """Whether someone has replaced or wrapped a function of transformers."""
    if isinstance(function, nn.Module):  # That is one which a hub kernel could replace.
        function = type(function).forward
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if home.partition(".")[0] not in ("transformers", "kernels", "torch"):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def was_displaced(module: nn.Module) -> bool:
    """Whether transformers has put a forward of its own back, as it does to load hub kernels."""
    attributes = module.__dict__
    if "_old_forward" in attributes and isinstance(attributes["_old_forward"], MethodType):
        return True
    return "forward" not in attributes or _HUB_KERNEL in attributes


def runs_ours(module: nn.Module) -> bool:
    """Whether our forward is the module's, or lies inside it."""
    forward = inspect.unwrap(getattr(module, _slot(module)), stop=_is_ours)
    return _is_ours(forward) and bool(forward.args[1].applies(module))


def is_plain(module: nn.Module) -> bool:
    """Whether nobody would miss it if a module of transformers were not called."""
    home = type(module).__module__.partition(".")[0]
    return home in ("transformers", "torch") and plain.is_plain(module, type(module))


def only_forward(module: nn.Module) -> Forward | None:
    """Our forward, if a call of the module would run nothing else and its weight may be read."""
    forward: Any = module.__dict__.get("forward")
    if torch.compiler.is_compiling() or not _is_ours(forward) or plain.has_hooks(module):
        return None
    replacement: Replacement = forward.args[1]
    function = replacement.function if replacement.applies(module) else None
    is_own = type(module) is nn.Linear or type(module).__module__.startswith("transformers.")
    return function if is_own and plain.are_plain(plain.parameter(module, "weight")) else None


def positional_names(module: nn.Module) -> list[str]:
    parameters = list(inspect.signature(module.forward).parameters.values())
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise TypeError(f"forward takes {len(names)} arguments by position, not more")
    return dict(**{names[i]: x for i, x in enumerate(args)}, **kwargs)


def _run(module: nn.Module, replacement: Replacement, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() and is_invariant():
        return _run_eagerly(module, replacement, *args, **kwargs)
    earlier = replacement.earlier
    if earlier is None:
        earlier = functools.partial(type(module).forward, module)
    if replacement.function is None or not replacement.applies(module):
        return earlier(*args, **kwargs)
    return replacement.function(module, earlier, *args, **kwargs)


# The compiler would leave out roundings between the operations that it fuses.
_run_eagerly: Forward = torch.compiler.disable(_run)  # type: ignore[no-untyped-call]


def _is_ours(forward: object) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _run


def _is_transformers_own(module: nn.Module) -> bool:
    return _HUB_KERNEL in vars(module) or _is_the_class_forward(module, _slot(module))


def _slot(module: nn.Module) -> str:
    """accelerate's hooks bring the weights and the inputs, so ours runs inside them."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_the_class_forward(module: nn.Module, slot: str) -> bool:
    forward = vars(module).get(slot)
    return forward is None or getattr(forward, "__func__", None) is type(module).forward


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` copies a module's attributes, so its replicas would run the original."""
    replica: nn.Module = getattr(type(module), _REPLICATE)(module)
    if (found := replacement_of(module)) is not None:
        setattr(replica, _slot(module), functools.partial(_run, replica, found))
    return replica
