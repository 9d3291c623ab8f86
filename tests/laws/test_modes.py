"""Torch's switches act on our functions as they do on its own attention."""

from dataclasses import replace

import pytest
import torch

from support.checks import assert_same_bits
from support.records import each_example
from support.tracing import compiled

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


def under_autocast(call, dtype=torch.bfloat16):
    def function(**arguments):
        with torch.autocast(call.device.type, dtype):
            return call.function(**arguments)

    return replace(call, function=function)


def lowered_by_hand(call, dtype):
    """A cache is never copied, so its dtype wins."""
    if caches := [name for name in ("k_cache", "k") if name in call.dense_rows]:
        dtype = call.tensors[caches[0]].dtype

    def function(**arguments):
        names = call.tensors.keys() & call.lowered
        outputs = call.changed(**arguments | {n: arguments[n].to(dtype) for n in names}).forward()
        if not call.narrowed:
            return outputs
        named = zip(
            call.incoming, outputs if isinstance(outputs, tuple) else [outputs], strict=True
        )
        return tuple(x.to(dtype) if name in call.narrowed else x for name, x in named)

    return replace(call, function=function)


def like_their_inputs(results, call):
    """An explicit backward gives each gradient in its input's dtype too, as autograd does."""
    dtypes = {f"d{name}": x.dtype for name, x in call.floats.items()}
    return {name: x.to(dtypes.get(name, x.dtype)) for name, x in results.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_example(lambda call: call.compiles)
def test_autocast_lowers_activations_and_nothing_else(example, dtype, device):
    call = example(device, dtype=torch.float32)
    got = under_autocast(call.to(device), dtype).run()
    assert_same_bits(got, like_their_inputs(lowered_by_hand(call, dtype).run(), call))


@each_example(lambda call: call.lowered)
def test_autocast_takes_activations_of_mixed_dtypes(example):
    call = example()
    for name in call.tensors.keys() & call.lowered:
        mixed = call.to("cpu").changed(**{name: call.tensors[name].float()})
        got = under_autocast(mixed.without_gradients()).run()
        assert_same_bits(got, like_their_inputs(call.to("cpu").without_gradients().run(), mixed))


@each_example(lambda call: call.wrt and call.lowered)
def test_autocast_acts_alike_in_a_compiled_graph(example):
    torch.compiler.reset()
    call = example(dtype=torch.float32)
    assert_same_bits(under_autocast(compiled(call, "eager")).run(), under_autocast(call).run())


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@each_example(lambda call: "deterministic" in call.arguments)
def test_torchs_deterministic_flag_is_obeyed(example, compiles, route):
    torch.compiler.reset()
    call = example(route.device, tokens=8192)
    want, call = call.run(), call.changed(deterministic=False)
    torch.use_deterministic_algorithms(True)
    try:
        got = (compiled(call) if compiles else call).run()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(got, want)
