"""A bad tensor is refused by its name, before anything is written."""

import numpy as np
import pytest
import torch

from support.checks import assert_same_bits
from support.records import each_example

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

SPOILERS = {
    "integers for floats and floats for integers": lambda x: (
        x.int() if x.is_floating_point() else x.float()
    ),
    "booleans": lambda x: x.bool(),
}


def assert_each_is_refused(call, names, spoil, error=ValueError, cause=""):
    before = call.writes()
    for name in names:
        with pytest.raises(error, match=rf"\b{name}\b{cause}"):
            call.changed(**{name: spoil(call.tensors[name])}).forward()
        assert_same_bits(call.writes(), before)


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@each_example()
def test_a_bad_dtype_is_named(example, spoil, device):
    call = example(device)
    for name, x in call.tensors.items():
        if spoil(x).dtype == x.dtype:
            continue
        # Probabilities are valid targets in torch.
        is_unsupported = name in ("target", "index") and spoil(x).is_floating_point()
        is_unsupported &= call.function.__name__ != "statistics"  # Only the head calls that.
        error = NotImplementedError if is_unsupported else ValueError
        assert_each_is_refused(call, [name], spoil, error)


@each_example()
def test_something_that_is_no_tensor_is_named(example):
    call = example()
    assert_each_is_refused(call, call.tensors, lambda _: [1.0], TypeError)


@pytest.mark.gpu
@each_example()
def test_a_tensor_on_another_device_is_named(example):
    call = example("cuda")
    _, *others = (name for name in call.tensors if name not in call.from_host)
    assert_each_is_refused(call, others, lambda x: x.cpu())


@pytest.mark.parametrize(
    "protect",
    [lambda x: np.broadcast_to(x.numpy(), x.shape), torch._neg_view],
    ids=["read-only", "negated"],
)
@each_example(lambda call: call.written)
def test_a_tensor_that_cannot_be_written_is_named(example, protect):
    call = example(dtype=torch.float32)
    assert_each_is_refused(
        call, call.written, protect, cause=" is (read-only|a lazily negated view)"
    )
