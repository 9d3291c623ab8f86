"""One call of a public function, with all that it takes to run it and to judge its results."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import torch

from support.checks import (
    assert_same_bits,
    assert_within,
    converted,
    moved,
    poisoned_allocations,
    poisoning,
    widened,
    with_gradients,
)

# For results that are rounded once, so that their own dtype sets their limit.
ROUNDED_ONCE = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-5, torch.float64: 1e-5}


def unexpanded(x):
    """x without its repeats along axes of stride 0."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


@dataclass(frozen=True)
class Call:
    """`reference` takes the same arguments in float64, and also overwrites those in `written`."""

    function: Callable
    reference: Callable
    arguments: dict  # by name; the first tensor is the one that sets the device and the library
    incoming: dict  # each output's name, and its gradient or None
    limits: dict  # of the relative error, by a result's name or else by its dtype
    dtype: torch.dtype  # whose rounding the limits allow for
    wrt: tuple = ()  # arguments that have a gradient
    written: tuple = ()  # arguments that change in place
    _: KW_ONLY
    lowered: tuple = ()  # arguments that autocast lowers
    narrowed: tuple = ()  # outputs that autocast lowers, though it lowers no argument
    dense_rows: tuple = ()  # arguments that need a last stride of 1
    from_host: tuple = ()  # arguments that may be on the CPU in a call on a GPU
    varies_with: tuple = ()  # what may change last bits: "strides", or the gradients "wanted"
    op: str | None = None  # the name in a trace, if it is not the record's
    compiles: bool = True
    no_grad: bool = False  # the function turns autograd off for itself

    @property
    def tensors(self):
        return {name: x for name, x in self.arguments.items() if torch.is_tensor(x)}

    @property
    def device(self):
        return next(iter(self.tensors.values())).device

    @property
    def floats(self):
        return {name: x for name, x in self.tensors.items() if x.is_floating_point()}

    @property
    def trained(self):
        return [name for name in self.wrt if name in self.tensors]

    def changed(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)

    def converted(self, convert):
        """With `convert` applied to every tensor, incoming gradients included."""
        arguments, incoming = converted(self.arguments, convert), converted(self.incoming, convert)
        return replace(self, arguments=arguments, incoming=incoming)

    def to(self, device):
        """A copy that shares no memory with this one."""
        return self.converted(lambda x: unexpanded(x).to(device, copy=True).expand(x.shape))

    def load(self, other):
        """Takes the values of a call with the same shapes, in place."""
        for ours, theirs in (self.tensors, other.tensors), (self.incoming, other.incoming):
            for name, x in ours.items():
                if x is not None:
                    unexpanded(x).copy_(unexpanded(theirs[name]))

    def without_gradients(self):
        return replace(self, incoming=dict.fromkeys(self.incoming))

    def forward(self):
        return self.function(**self.arguments)

    def outputs(self):
        """What the function returns, by name and still in autograd's graph."""
        returned = self.forward()
        returned = returned if isinstance(returned, tuple) else (returned,)
        return {n: x for n, x in zip(self.incoming, returned, strict=True) if x is not None}

    def writes(self):
        """Unused slots hold NaN, which becomes a number here so that it can be compared."""
        return {name: self.arguments[name].detach().nan_to_num(7.0) for name in self.written}

    def run(self):
        """Outputs, gradients and written tensors by name. It touches no global setting."""
        # An earlier run may have left a buffer with a history.
        used = [name for name in self.written if getattr(self.arguments[name], "grad_fn", None)]
        arguments = self.arguments | {name: self.arguments[name].detach() for name in used}
        return with_gradients(self.function, arguments, self.incoming, self.wrt) | self.writes()

    def run_poisoned(self):
        """With NaN in all new memory, so that what the call leaves unwritten shows."""
        if self.arguments.get("deterministic") is False:
            return replace(self, function=poisoning(self.function)).run()
        with poisoned_allocations():
            return self.run()

    def exact(self):
        """What `run` should give. It writes to no argument, so call it first."""
        arguments = widened(self.arguments)
        arguments |= {name: arguments[name].clone() for name in self.written}
        return replace(self, function=self.reference, arguments=arguments).run()

    def limit(self, name, x):
        return self.limits[name if name in self.limits else x.dtype]

    def assert_close(self, got, want):
        __tracebackhide__ = True
        limits = {name: self.limit(name, x) for name, x in got.items()}
        assert_within(moved(got, "cpu"), moved(want, "cpu"), limits)

    def check(self, device):
        """Runs a copy on `device`, and compares it with float64 computed where this one is."""
        __tracebackhide__ = True
        got = self.to(device).run_poisoned()
        self.assert_close(got, self.exact())

    def assert_like(self, change, *others):
        """`others` differ by `change`, which keeps every bit unless `varies_with` names it."""
        __tracebackhide__ = True
        varies = change in self.varies_with
        want = self.exact() if varies else self.run()
        for other in others:
            got = other.run_poisoned()
            absent = {f"d{name}" for name in self.wrt if name not in other.wrt}
            compare = self.assert_close if varies else assert_same_bits
            compare(got, {name: x for name, x in want.items() if name not in absent})
