"""Bad calls to `chunk_kda` and `fused_recurrent_kda` raise an error that names the cause."""

import math

import pytest
import torch

import sennit
from ops.delta_rule.cases import Case

CASE = Case(batch=2, tokens=5, heads=2, group=2, K=16, V=24)
both_functions = pytest.mark.parametrize(
    "function", [sennit.chunk_kda, sennit.fused_recurrent_kda], ids=["chunk", "recurrent"]
)

BAD_TENSORS = {
    "q of rank 3": ("q", lambda x: x[0]),
    "k with fewer tokens": ("k", lambda x: x[:, 1:]),
    "k with fewer heads": ("k", lambda x: x[:, :, 1:]),
    "k with fewer channels": ("k", lambda x: x[..., 8:]),
    "v with a smaller batch": ("v", lambda x: x[1:]),
    "v with heads that form no groups": ("v", lambda x: x[:, :, 1:]),
    "g for each key head": ("g", lambda x: x[:, :, 2:]),
    "g without channels": ("g", lambda x: x[..., 0]),
    "beta for each key head": ("beta", lambda x: x[:, :, 2:]),
    "short A_log": ("A_log", lambda x: x[1:]),
    "dt_bias without channels": ("dt_bias", lambda x: x[:, 0]),
    "too few states": ("initial_state", lambda x: x[1:]),
    "state in the other layout": ("initial_state", lambda x: x.mT),
    "integer q": ("q", lambda x: x.int()),
    "integer g": ("g", lambda x: x.long()),
    "boolean beta": ("beta", lambda x: x.bool()),
    "complex v": ("v", lambda x: x.to(torch.complex64)),
    "integer state": ("initial_state", lambda x: x.int()),
}


@both_functions
@pytest.mark.parametrize(("name", "spoil"), BAD_TENSORS.values(), ids=BAD_TENSORS)
def test_a_bad_shape_or_dtype_is_named(function, name, spoil, device):
    arguments, _, _ = CASE.make(device)
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        function(**arguments | {name: spoil(arguments[name])})


@both_functions
@pytest.mark.parametrize(("K", "V"), [(0, 16), (16, 0), (257, 16), (16, 513)])
def test_a_head_size_outside_the_limits_is_refused(function, K, V, device):
    arguments, _, _ = Case(tokens=2, K=K, V=V).make(device)
    with pytest.raises(ValueError, match=f"head size of {V if K == 16 else K}"):
        function(**arguments)


BAD_OFFSETS = {
    "floats": torch.tensor([0.0, 2.0, 5.0]),
    "rank 2": torch.tensor([[0, 2, 5]]),
    "none at all": torch.zeros(0, dtype=torch.int32),
}


@both_functions
@pytest.mark.parametrize("offsets", BAD_OFFSETS.values(), ids=BAD_OFFSETS)
def test_malformed_offsets_are_refused(function, offsets, device):
    arguments, _, _ = Case(lengths=(2, 3), K=8, V=8, state=False).make(device)
    with pytest.raises(ValueError, match="cu_seqlens"):
        function(**arguments | {"cu_seqlens": offsets.to(device)})


@both_functions
def test_offsets_need_a_batch_of_one(function, device):
    arguments, _, _ = CASE.make(device)
    with pytest.raises(ValueError, match="cu_seqlens"):
        function(**arguments, cu_seqlens=torch.tensor([0, 2, 5], device=device))


BAD_OPTIONS = {
    "both layout names": (
        {"state_v_first": True, "transpose_state_layout": True},
        ValueError,
        "state_v_first",
    ),
    "negative eigenvalues without the sigmoid": (
        {"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False},
        ValueError,
        "allow_neg_eigval",
    ),
    "zero bound": ({"lower_bound": 0.0}, ValueError, "lower_bound"),
    "positive bound": ({"lower_bound": 1.0}, ValueError, "lower_bound"),
    "NaN bound": ({"lower_bound": math.nan}, ValueError, "lower_bound"),
    "safe gate without a bound": (
        {"safe_gate": True, "lower_bound": None},
        ValueError,
        "safe_gate",
    ),
    "safe gate below -5": ({"safe_gate": True, "lower_bound": -5.5}, ValueError, "safe_gate"),
    "unknown keyword": ({"use_qk_l2norm": True}, TypeError, "use_qk_l2norm"),
    "not a tensor": ({"v": [1.0]}, TypeError, r"\bv\b"),
}


@both_functions
@pytest.mark.parametrize(("options", "error", "cause"), BAD_OPTIONS.values(), ids=BAD_OPTIONS)
def test_a_bad_option_is_named(function, options, error, cause):
    arguments, _, _ = CASE.make()
    with pytest.raises(error, match=cause):
        function(**arguments | options)


@both_functions
def test_a_beta_for_each_channel_is_not_implemented(function):
    arguments, _, _ = CASE.make()
    with pytest.raises(NotImplementedError, match="beta"):
        function(**arguments | {"beta": arguments["v"]})


def test_context_parallelism_is_not_implemented():
    with pytest.raises(NotImplementedError, match="cp_context"):
        sennit.chunk_kda(**CASE.make()[0], cp_context=object())


def test_intermediate_states_need_chunks_of_64():
    with torch.no_grad(), pytest.raises(NotImplementedError, match="chunk_size"):
        sennit.chunk_kda(**CASE.make()[0], return_intermediate_states=True, chunk_size=32)


def test_intermediate_states_need_gradients_disabled():
    with pytest.raises(ValueError, match="return_intermediate_states"):
        sennit.chunk_kda(**CASE.make()[0], return_intermediate_states=True)
