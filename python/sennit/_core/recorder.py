"""Watches one run of a function, and makes its program.

It sees torch's calls as a dispatch mode and ours as the extension's observer, so none is missed.
It holds no tensor, so the run takes no more memory than any other.
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .program import Allocations, Frame, Function, Maker, Outcome, Program, Step, Tensors

_core: Any = torch._C
_aten: Any = torch.ops.aten
_ALLOCATIONS = frozenset((_aten.new_empty.default, _aten.empty_like.default))
_PRODUCTS = frozenset((_aten.mm.default, _aten.mm.out, _aten.addmm.out, _aten.addmm_.default))
_UNREPEATABLE = frozenset(
    (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view)
)


class Recorder:
    """
    Attributes:
        is_repeatable: False once the run has shown something that a program could not repeat.
        is_inside: Whether a call is running, whose own calls are no steps.
        addresses: For each slot, that of its first element.
        last_uses: For each slot, the last step that needs it.
        places: By a tensor's identity: its slot, whether it is only a view of that, and a weak
            reference, which keeps any other tensor from getting this identity.
    """

    def __init__(self, tensors: Tensors) -> None:
        self.inputs, self.is_repeatable, self.is_inside = len(tensors), True, False
        self.steps, self.addresses, self.last_uses = list[Step](), list[int](), dict[int, int]()
        self.places: dict[int, tuple[int, bool, object]] = {}
        first = next(x for x in tensors if x is not None)
        self.allocations = Allocations(first.device.index) if first.is_cuda else None
        for x in tensors:
            self._add(x)

    def watch(self, function: Function, *arguments: Any) -> Outcome:
        earlier = _native.observe(self._ours)
        _core._push_on_torch_dispatch_stack(self)
        try:
            return function(*arguments)
        finally:
            _core._pop_torch_dispatch_stack(None)
            _native.observe(earlier)

    def program(self, facts: Any, results: Sequence[Any]) -> Program | None:
        makers = [self._maker(x) for x in results]
        for slot, step in self.last_uses.items():
            if step < len(self.steps):
                self.steps[step].spent.append(slot)
        spare = [None] * (len(self.addresses) - self.inputs)
        program = Program(spare, self.steps, facts, makers, self.allocations)
        return program if self.is_repeatable else None

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_inside:
            return op(*args, **kwargs)
        if op in _PRODUCTS and (out := self._product(args, kwargs)) is not None:
            return out
        result = self._run(op, *args, **kwargs)
        results = _listed(result)
        if op.is_view:
            # An offset that is given counts from the start of the storage, and not of the slot.
            self.is_repeatable &= op is not _aten.as_strided.default or len(args) + len(kwargs) < 4
            self.is_repeatable &= op is not _aten.view.dtype
            slot, _ = self._use(args[0])
            self.places |= {x._cdata: (slot, True, _core._WeakTensorRef(x)) for x in results}
        elif op in _ALLOCATIONS and result.is_contiguous() and result.device == args[0].device:
            self._allocate(result, args[0])
        elif (
            op is _aten.cat.default
            and all(x.dtype == result.dtype for x in args[0])
            and result.is_contiguous()
        ):
            self._allocate(result, args[0][0])
            self._append(
                partial(_in_torch, torch.cat, self._maker(args), {"out": self._maker(result)}), []
            )
        else:
            self.allocations = None
            self.is_repeatable &= _UNREPEATABLE.isdisjoint(op.tags)
            self.is_repeatable &= all(isinstance(x, Tensor) for x in results)
            keywords = {name: self._maker(x) for name, x in kwargs.items()}
            self._append(partial(_in_torch, op, self._maker(args), keywords), results)
        return result

    def _ours(self, operation: _native.Operation, name: str, *arguments: Any) -> Any:
        method = getattr(operation, name)
        if self.is_inside:
            return method(*arguments)
        windows, made = self._windows(arguments), list[Tensor]()
        results = self._run(method, *arguments, [made])
        if name == "forward" and (buffers := arguments[1]) is not None:
            self._append(
                partial(_with_buffers, method, *windows), (*results, *buffers.values()), made
            )
        else:
            self._append(partial(method, *windows), results, made)
        return results

    def _product(self, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Runs it as the program will, so that both give the same bits. None leaves it to torch."""
        *added, a, b = args
        given = kwargs.get("out", added[0] if added else None)
        if not (a.is_cuda and a.itemsize == 2) or (added and added[0] is not given):
            return None
        out: Tensor = a.new_empty(a.shape[0], b.shape[1]) if given is None else given
        scales = kwargs.get("alpha", 1), kwargs.get("beta", 1) if added else 0
        made = list[Tensor]()
        if not all(map(_is_aligned, (out, a, b))) or not _multiplies(out, a, b, scales, [made]):
            return None
        if given is None:
            self._allocate(out, a)
        windows = self._window(out), self._window(a), self._window(b)
        self._append(partial(_native.multiply, *windows, scales), [], made)
        return out

    def _allocate(self, new: Tensor, beside: Tensor) -> None:
        like: Any = _native.window(0, new.data_ptr(), new)
        self.is_repeatable &= like is not None
        self._append(partial(_native.allocate, like, self._window(beside)), [new], [new])

    def _run(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.is_inside = True
        try:
            return call(*args, **kwargs)
        finally:
            self.is_inside = False

    def _append(self, call: Maker, results: Sequence[Any], made: Sequence[Tensor] = ()) -> None:
        """`made` is all that the extension has allocated for the call."""
        new = []
        for i, x in enumerate(results):
            if isinstance(x, Tensor) and x._cdata not in self.places:
                new.append((i, slot := self._add(x)))
                self.last_uses[slot] = len(self.steps)
        self.steps.append(Step(call, new, []))
        if not all(x.ndim for x in made):
            self.allocations = None
        if (plan := self.allocations) is not None:
            for x in made:
                if (place := self.places.get(x._cdata)) is not None:
                    plan.slots.append((len(plan.layouts), place[0]))
                plan.layouts.append((tuple(x.shape), x.stride(), x.dtype))
                plan.bytes += x.nbytes

    def _add(self, x: Any) -> int:
        slot = len(self.addresses)
        self.addresses.append(0 if x is None else x.data_ptr())
        if x is not None:
            self.places[x._cdata] = slot, False, _core._WeakTensorRef(x)
        return slot

    def _use(self, x: Any) -> tuple[int, bool]:
        if x._cdata not in self.places:  # It is no input, and no call has made it.
            self.is_repeatable = False
            self._add(x)
        slot, is_view, _ = self.places[x._cdata]
        self.last_uses[slot] = len(self.steps)
        return slot, is_view

    def _window(self, x: Tensor) -> Any:
        slot, _ = self._use(x)
        window = _native.window(slot, self.addresses[slot], x)
        self.is_repeatable &= window is not None
        return window

    def _windows(self, x: Any) -> Any:
        """An argument of one of our calls, with windows for its tensors."""
        if type(x) is tuple:
            return tuple([self._windows(each) for each in x])
        if type(x) is dict:
            return {name: self._windows(each) for name, each in x.items()}
        return self._window(x) if isinstance(x, Tensor) else x

    def _maker(self, x: Any) -> Any:
        """What makes a result, or an argument of one of torch's calls, from the frame."""
        if isinstance(x, (list, tuple)):
            makers = [self._maker(each) for each in x]
            return lambda frame: [make(frame) for make in makers]
        if not isinstance(x, Tensor):
            return lambda _: x
        slot, is_view = self._use(x)
        return getattr(self._window(x), "tensor", None) if is_view else itemgetter(slot)


def _is_aligned(matrix: Tensor) -> bool:
    """Whether it is one of the usual, whose rows or columns start at multiples of 16 bytes."""
    return min(matrix.shape) > 1 and max(matrix.stride()) % 8 == 0 and matrix.data_ptr() % 16 == 0


def _multiplies(*arguments: Any) -> bool:
    """False if the matrices have gaps, or cuBLASLt has no kernel or was not found."""
    try:
        _native.multiply(*arguments)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return False
    return True


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else [result]


def _with_buffers(forward: Any, arguments: Any, buffers: Any, name: Any, frame: Frame) -> Tensors:
    buffers = buffers.copy()
    return *forward(arguments, buffers, name, frame), *buffers.values()


def _in_torch(call: Any, args: Maker, keywords: dict[str, Maker], frame: Frame) -> Sequence[Any]:
    return _listed(call(*args(frame), **{name: make(frame) for name, make in keywords.items()}))
