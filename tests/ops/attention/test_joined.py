"""The forms that take q, k and v, or k and v, in one tensor."""

import numpy as np
import pytest
import torch

import sennit
from support.checks import assert_same_bits, offsets, with_gradients
from support.draws import normal

FORMS = "qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"
OPTIONS = {"causal": True, "window_size": (20, 0), "softmax_scale": 0.2, "deterministic": True}

each_form = pytest.mark.parametrize("form", FORMS)


def calls(form, device, dtype=torch.bfloat16):
    """The form, the same through the separate function, and their tensors."""
    draw, is_varlen, has_q = normal(device, dtype), "varlen" in form, "qkv" in form
    rows, ends = (70,) if is_varlen else (2, 35), offsets([30, 0, 40]).to(device)
    tensors = {} if has_q else {"q": draw(*rows, 4, 64)}
    tensors["joined"] = draw(*rows, 3 if has_q else 2, 2, 64)
    both = (ends, ends, 40, 40) if is_varlen else ()
    separate = sennit.flash_attn_varlen_func if is_varlen else sennit.flash_attn_func

    def ours(**given):
        function = getattr(sennit, f"flash_attn_{form}_func")
        return function(*given.values(), *both[:: 2 if has_q else 1], **OPTIONS)

    def theirs(joined, **q):
        return separate(*q.values(), *joined.unbind(-3), *both, **OPTIONS)

    return ours, theirs, tensors, {"out": draw(*rows, 2 if has_q else 4, 64)}


@each_form
def test_a_form_has_the_bits_of_separate_tensors(form, route):
    ours, theirs, tensors, incoming = calls(form, route.device)
    want = with_gradients(theirs, tensors, incoming, tensors)
    assert_same_bits(with_gradients(ours, tensors, incoming, tensors), want)


@pytest.mark.untuned
@pytest.mark.sanitizer
@pytest.mark.parametrize(("tokens", "size"), [(40, 20), (40, 128), (40, 512), (1, 64)])
def test_the_gradient_is_written_as_one_tensor(tokens, size, route):
    draw = normal(route.device, torch.bfloat16)
    tensors, incoming = {"qkv": draw(2, tokens, 3, 2, size)}, {"out": draw(2, tokens, 2, size)}
    tensors["learnable_sink"] = draw(2)

    def separate(qkv, **sink):
        return sennit.flash_attn_func(*qkv.unbind(2), **sink)

    got = with_gradients(sennit.flash_attn_qkvpacked_func, tensors, incoming, tensors)
    assert_same_bits(got, with_gradients(separate, tensors, incoming, tensors))
    qkv = tensors["qkv"].requires_grad_()
    out = sennit.flash_attn_qkvpacked_func(qkv)
    assert out.grad_fn.next_functions[0][0].variable is qkv


def test_a_form_is_traced_whole():
    ours, theirs, tensors, incoming = calls("kvpacked", "cpu")
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=torch.__version__ >= "2.10")
    got, want = (with_gradients(f, tensors, incoming, tensors) for f in (compiled, theirs))
    assert_same_bits(got, want)


def test_numpy_works_and_a_wrong_shape_is_refused():
    qkv = normal("cpu", torch.float32)(1, 9, 3, 2, 16)
    got = np.from_dlpack(sennit.flash_attn_qkvpacked_func(qkv.numpy()))
    assert np.array_equal(got, sennit.flash_attn_qkvpacked_func(qkv).numpy())
    with pytest.raises(ValueError, match=r"kv has shape \[1, 9, 3, 2, 16\]: expected \[B, T, 2,"):
        sennit.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)
