"""`FlashAttention`, whose backward needs neither autograd nor an earlier forward."""

import pickle

import numpy as np
import pytest
import torch

import sennit
from ops.attention.cases import Case, assert_close, exact
from support.checks import only, poisoned_allocations

NAMES = ("out", "dq", "dk", "dv")


def both_passes(layer, q, k, v, do):
    with poisoned_allocations():
        out = layer.forward(q, k, v)
        layer.forward(do, v, k)  # which the backward must not remember
        grads = layer.backward(q, k, v, out, do)
    assert type(grads) is sennit.FlashAttentionGrads
    return dict(zip(NAMES, (out, grads.grad_q, grads.grad_k, grads.grad_v), strict=True))


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("merged", [False, True], ids=["heads apart", "heads merged"])
def test_both_passes_are_accurate(merged, causal, route):
    arguments, do = Case(batch=2, heads=3, key_heads=3, causal=causal).make(route.device)
    shaped = (lambda x: x.flatten(2)) if merged else (lambda x: x)
    want = {name: shaped(x) for name, x in only(exact(arguments, do), *NAMES).items()}
    tensors = (shaped(x) for x in (arguments["q"], arguments["k"], arguments["v"], do))
    assert_close(both_passes(sennit.FlashAttention(192, 3, causal), *tensors), want)


def test_keys_may_have_fewer_heads_and_another_length(route):
    arguments, do = Case(queries=40, keys=90, causal=True).make(route.device)
    tensors = (arguments["q"], arguments["k"], arguments["v"], do)
    got = both_passes(sennit.FlashAttention(256, 4, True), *tensors)
    assert_close(got, only(exact(arguments, do), *NAMES))


def test_autocast_lowers_both_passes_and_gradients_keep_their_dtype(route):
    arguments, do = Case(key_heads=4).make(route.device)
    tensors = (x.float() for x in (arguments["q"], arguments["k"], arguments["v"], do))
    with torch.autocast(route.device, torch.bfloat16):
        got = both_passes(sennit.FlashAttention(256, 4, False), *tensors)
    assert [x.dtype for x in got.values()] == [torch.bfloat16] + [torch.float32] * 3
    assert_close(got, only(exact(arguments, do), *NAMES))


def test_numpy_gets_gradients_without_autograd():
    arguments, do = Case(queries=20, key_heads=4, sizes=(8, 8), dtype=torch.float32).make()
    arrays = (x.numpy() for x in (arguments["q"], arguments["k"], arguments["v"], do))
    got = both_passes(sennit.FlashAttention(np.int64(32), 4, False), *arrays)
    assert all(type(x) is sennit.Tensor for x in got.values())
    got = {name: torch.from_dlpack(x) for name, x in got.items()}
    assert_close(got, only(exact(arguments, do), *NAMES))


def test_a_layer_can_be_pickled():
    layer = pickle.loads(pickle.dumps(sennit.FlashAttention(dim=64, num_heads=2, causal=True)))
    assert (layer.dim, layer.num_heads, layer.causal) == (64, 2, True)


@pytest.mark.parametrize(
    ("dim", "heads", "error", "message"),
    [
        (100, 3, ValueError, "num_heads to divide dim"),
        (64, 0, ValueError, "num_heads is 0"),
        (0, 2, ValueError, "head size of 0"),
        (-64, 2, ValueError, "dim is -64"),
        (64.0, 2, TypeError, "dim has type float"),
        (513, 1, NotImplementedError, "head size of 513"),
    ],
)
def test_bad_sizes_are_refused_at_once(dim, heads, error, message):
    with pytest.raises(error, match=message):
        sennit.FlashAttention(dim, heads, False)


@pytest.mark.parametrize("name", ["q", "k", "v", "output", "grad_output"])
@pytest.mark.parametrize("shape", [(1, 5, 16), (1, 5, 4, 8), (5, 32)], ids=str)
def test_a_tensor_of_another_shape_is_refused_by_name(name, shape):
    tensors = dict.fromkeys(("q", "k", "v", "output", "grad_output"), torch.zeros(1, 5, 32))
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        sennit.FlashAttention(32, 2, False).backward(**tensors | {name: torch.zeros(shape)})
