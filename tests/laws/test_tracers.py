"""A tracer follows a call or refuses it, and never records its result as a constant."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from support.checks import REFUSALS, assert_same_bits
from support.records import each_example, examples

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:Converting a tensor to a Python"
)


def _exported(function, tensors):
    class Wrapper(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    return torch.export.export(Wrapper(), tensors, strict=False).module()


def _symbolic(function, tensors):
    graph = torch.fx.symbolic_trace(lambda xs: function(*(xs[i] for i in range(len(tensors)))))
    return lambda *tensors: graph(tensors)


FOLLOWED = {
    "make_fx": lambda function, tensors: make_fx(function)(*tensors),
    "before dispatch": lambda function, tensors: make_fx(function, pre_dispatch=True)(*tensors),
    "export": _exported,
}
FOLLOWED_OR_REFUSED = {"symbolic": _symbolic}
if hasattr(torch.jit, "trace"):
    FOLLOWED_OR_REFUSED["jit"] = functools.partial(torch.jit.trace, check_trace=False)


def traced(tracer, call):
    """A function of the call's tensors, traced on their present values."""

    def function(*tensors):
        return tuple(
            call.changed(**dict(zip(call.tensors, tensors, strict=True))).outputs().values()
        )

    return tracer(function, tuple(call.tensors.values()))


def assert_follows_its_inputs(graph, example):
    call, eager = example(seed=1), example(seed=1)
    want = eager.outputs()
    got = dict(zip(want, graph(*call.tensors.values()), strict=True))
    assert_same_bits(got | call.writes(), want | eager.writes())


@pytest.mark.parametrize("tracer", FOLLOWED.values(), ids=FOLLOWED)
@each_example(lambda call: call.compiles)
def test_a_traced_function_follows_its_inputs(example, tracer):
    assert_follows_its_inputs(traced(tracer, example()), example)


@pytest.mark.parametrize(
    ("example", "name"),
    [(example, name) for example in examples() for name in FOLLOWED_OR_REFUSED]
    + [
        (example, name) for example in examples(lambda call: not call.compiles) for name in FOLLOWED
    ],
    ids=str,
)
def test_any_other_trace_follows_its_inputs_or_is_refused(example, name):
    try:
        graph = traced((FOLLOWED | FOLLOWED_OR_REFUSED)[name], example())
    except (*REFUSALS, RuntimeError) as error:
        if isinstance(error, REFUSALS) or "not supported" in str(error):
            return
        raise
    assert_follows_its_inputs(graph, example)
