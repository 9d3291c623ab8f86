"""An operation's declaration in Rust, and the little that Python adds to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .. import _native
from .types import Arguments, Results

# From the arguments and the sizes that they show, both by name: the sizes in lower case, and for a
# result whose declaration does not give them, its shape and dtype. Sizes may be symbolic, the
# arguments may be bad, and it never fails.
Derive: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]

NATIVE = {native.signature()[0]: native for native in _native.operations()}
# Every `Signature` that has been made, by its operator's name.
DECLARED: dict[str, "Signature"] = {}


@dataclass(frozen=True)
class Field:
    """An argument or a result. `Field` in the crate's op/signature.rs explains the attributes."""

    name: str
    label: str
    kind: str
    optional: bool
    rule: str
    source: str | None
    dims: tuple[str, ...] | None
    when: str | None

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("Read", "Written")


class Signature:
    """One form of an operation.

    Attributes:
        operator, function: Its name in `torch.ops.sennit`, and that of the function that it serves.
        arguments, results: Of a call, in order.
        incoming, gradients: What a backward takes after the arguments, and what it returns. Both
            are empty if there is none.
    """

    def __init__(
        self,
        operator: str,
        derive: Derive | None = None,
        named: Callable[[dict[str, Any]], str] | None = None,
        advice: str = "",
        detached: tuple[str, ...] = (),
        lengths: Mapping[str, tuple[str, ...]] | None = None,
        dtype_of: str | None = None,
        node: Callable[[Arguments], Results | None] | None = None,
    ) -> None:
        """
        Args:
            operator: As it was declared.
            derive: The twin of `Op::size` and `Op::spec`, for fake kernels.
            named: The function's name in errors, where the arguments decide it.
            advice: Follows "has no backward" in that error.
            detached: The statistics among the results of an operation without a backward. They
                have no gradient, so a backward need not raise for them.
            lengths: For an operation with a tape, the inputs' leading dimensions that a compiled
                graph leaves free: "batch", "tokens", "sequences" or "offsets".
            dtype_of: A cache, which is never copied. Autocast gives the activations its dtype.
            node: Runs a call in eager autograd, or returns None and leaves it to the usual node.
        """
        DECLARED[operator], self.native = self, NATIVE[operator]
        self.plain = self.native.plain
        self.operator, self.function, self.gradients_in_order, *lists = self.native.signature()
        self.arguments, self.results, self.incoming, self.gradients = (
            tuple(Field(*field) for field in fields) for fields in lists
        )
        self.derive, self.named, self.advice, self.node = derive, named, advice, node
        self.detached, self.lengths = detached, lengths or {}

        # Places, which are found once so that no call looks for a name.
        names, results = [f.name for f in self.arguments], [f.name for f in self.results]
        self.first: int = self.native.first
        self.tensors = tuple(i for i, field in enumerate(self.arguments) if field.is_tensor)
        self.written = tuple(i for i in self.tensors if self.arguments[i].kind == "Written")
        activations = {field.name for field in self.arguments if field.rule == "Activation"}
        self.lowered = tuple(
            i
            for i, field in enumerate(self.arguments)
            if field.kind == "Read" and activations & {field.name, field.source}
        )
        self.dtype_of = None if dtype_of is None else names.index(dtype_of)
        self.asked_by = tuple(None if f.when is None else names.index(f.when) for f in self.results)
        self.always_kept = tuple(f.name for f in self.results if f.optional and f.when is None)
        self.has_tape = any(field.rule == "Tape" for field in self.incoming)
        self.saved = tuple(
            results.index(f.source or "") for f in self.incoming if f.rule == "Saved"
        )
        # For each tensor that comes in, the result whose gradient it is. The others were saved.
        self.arriving = tuple(
            results.index(f.source or "") if f.rule == "GradientOf" else None for f in self.incoming
        )
        # The results that some call returns without a gradient.
        self.may_be_constant = tuple(
            i for i, by in enumerate(self.asked_by) if by is not None or i not in self.arriving
        )
        # Whether a gradient that cannot be left out may be missing while another arrives.
        gradients = [field for field in self.incoming if field.rule == "GradientOf"]
        self.needs_zeros = len(gradients) > 1 and not all(field.optional for field in gradients)
        # The flags that only ask for results. They come last, and a backward's schema lacks them.
        self.flags = len({i for i in self.asked_by if i is not None and i not in self.tensors})
        if self.gradients and (
            [field.source for field in self.gradients] != names[: len(self.gradients)]
            or self.tensors[-1] >= len(self.tensors)
        ):
            raise TypeError(
                f"{operator} has a backward, so its arguments must be the inputs that have "
                "gradients, in the order of those, then its other tensors, and then the rest"
            )

    def by_name(self, arguments: Arguments) -> dict[str, Any]:
        return {field.name: x for field, x in zip(self.arguments, arguments, strict=False)}

    def function_of(self, arguments: Arguments) -> str:
        return self.function if self.named is None else self.named(self.by_name(arguments))

    def is_asked(self, result: int, arguments: Arguments) -> bool:
        place = self.asked_by[result]
        if place is None:
            return True
        asking = arguments[place]
        return asking is not None if self.arguments[place].is_tensor else bool(asking)
