"""Bad arguments are refused by name, before anything is written."""

import pytest
import torch

from ops.attention.cases import CACHES, CacheCase, Case, PagedCase, function_for
from support.checks import assert_same_bits
from support.faults import faults_raised

DENSE = Case(batch=2, queries=5, keys=7)
PACKED = Case(lengths=((2, 3), (3, 4)))
CACHED = CacheCase(filled=(4, 2), spare=3, indexed=True)
PAGED = CacheCase(filled=(4, 2), spare=3, page=4)
TURNED = CacheCase(filled=(4, 2), spare=3, rotary=32)
PACKED_PAGES = PagedCase(lengths=((2, 3), (3, 4)), page=8)


def ints(*values):
    return lambda x: torch.tensor(values, dtype=torch.int32, device=x["q"].device)


def zeros(*shape):
    return lambda x: x["q"].new_zeros(shape)


def changed(name, change):
    return {name: lambda x: change(x[name])}


UNSUPPORTED = [
    (DENSE, {"v": zeros(2, 7, 2, 513)}, "v has a head size of 513"),
    (PACKED_PAGES, {"dropout_p": 0.1}, "dropout_p is 0.1"),
    (CACHED, {"q": zeros(2, 1, 4, 520)}, "q has a head size of 520"),
    (CACHED, changed("v_cache", lambda x: x[..., :12]), "v_cache has a head size of 12"),
]

WRONG_TYPES = [
    (DENSE, {"q": None}, "q has type NoneType"),
    (DENSE, {"v": [1.0]}, "v has type list"),
    (DENSE, {"dropout_p": None}, "dropout_p has type NoneType"),
    (DENSE, {"softmax_scale": "1"}, "softmax_scale has type str"),
    (DENSE, {"softmax_scale": zeros()}, "softmax_scale has type Tensor"),
    (DENSE, {"window_size": 4}, "window_size has type int"),
    (DENSE, {"window_size": (1, 2, 3)}, "window_size .* two integers"),
    (DENSE, {"window_size": zeros(2)}, "window_size .* two integers"),
    (DENSE, {"softcap": None}, "softcap has type NoneType"),
    (PACKED, {"cu_seqlens_k": None}, "cu_seqlens_k has type NoneType"),
    (PACKED, {"max_seqlen_q": 3.0}, "max_seqlen_q has type float"),
    (CACHED, {"cache_seqlens": [4, 2]}, "cache_seqlens has type list"),
    (CACHED, {"num_splits": None}, "num_splits has type NoneType"),
]

INCONSISTENT = [
    (DENSE, {"q": zeros(5, 4, 64)}, "q has shape .* four dimensions"),
    (DENSE, {"q": zeros(2, 5, 0, 64)}, "q has 0 heads"),
    (DENSE, {"q": zeros(2, 5, 3, 64)}, "k has 2 heads, but q has 3"),
    (DENSE, {"q": zeros(3, 5, 4, 64)}, "k has a batch of 2, but q has 3"),
    (DENSE, {"k": zeros(2, 7, 2, 32)}, "k has a head size of 32, but q has 64"),
    (DENSE, {"v": zeros(2, 6, 2, 64)}, r"v has shape \[2, 6, 2, 64\], but k has"),
    (DENSE, changed("q", torch.Tensor.double), "q has dtype float64"),
    (DENSE, changed("k", torch.Tensor.int), "k has dtype int32"),
    (DENSE, changed("v", torch.Tensor.half), "v has dtype float16, but q has bfloat16"),
    (DENSE, changed("q", lambda q: q[:, :1].expand(-1, 2**30, -1, -1)), r"limit is 2\^30"),
    (DENSE, {"dropout_p": -0.1}, "dropout_p is -0.1"),
    (PACKED, {"dropout_p": 1}, "dropout_p is 1"),
    (DENSE, {"dropout_p": torch.nan}, "dropout_p is NaN"),
    (DENSE, {"alibi_slopes": zeros(4)}, "alibi_slopes has dtype bfloat16"),
    (PACKED, {"alibi_slopes": lambda x: zeros(1, 4)(x).float()}, r"expected \[4\] or \[2, 4\]"),
    (CACHED, {"learnable_sink": zeros(2)}, "learnable_sink has shape"),
    (PACKED, {"block_table": ints((0,), (1,))}, "has shape .* four dimensions"),
    (PACKED_PAGES, changed("block_table", lambda x: x[:1]), "block_table has shape"),
    (TURNED, {"rotary_sin": None}, "only one of rotary_cos and rotary_sin"),
    (TURNED, {"k": None, "v": None}, "rotary_sin need k and v"),
    (TURNED, {"rotary_cos": zeros(9, 12)}, "R is a multiple of 16"),
    (TURNED, {"rotary_cos": zeros(9, 40)}, "up to 64"),
    (TURNED, {"rotary_sin": zeros(10, 16)}, "rotary_sin has shape"),
    (TURNED, {"rotary_cos": zeros(7, 16), "rotary_sin": zeros(7, 16)}, "expected at least 8"),
    (TURNED, changed("rotary_cos", torch.Tensor.float), "rotary_cos has dtype float32"),
    (DENSE, {"softmax_scale": torch.inf}, "softmax_scale is inf"),
    (DENSE, {"softcap": torch.nan}, "softcap is NaN"),
    (PACKED, {"k": zeros(1, 7, 2, 64)}, "k has shape .* three dimensions"),
    (PACKED, changed("cu_seqlens_q", torch.Tensor.long), "cu_seqlens_q has dtype int64"),
    (PACKED, {"cu_seqlens_q": ints()}, "cu_seqlens_q is empty"),
    (PACKED, {"cu_seqlens_q": ints((0, 2, 5))}, "cu_seqlens_q has shape"),
    (PACKED, {"cu_seqlens_k": ints(0, 7)}, "cu_seqlens_k has shape"),
    (PACKED, {"max_seqlen_k": -1}, "max_seqlen_k is -1"),
    (CACHED, {"v": None}, "only one of k and v"),
    (CACHED, {"cache_seqlens": None}, "k and v need cache_seqlens"),
    (CACHED, {"cache_seqlens": 8}, "cache_seqlens is 8: expected 0 to 7"),
    (CACHED, {"cache_seqlens": -1}, "cache_seqlens is -1"),
    (CACHED, {"cache_seqlens": ints(4)}, "cache_seqlens has shape"),
    (CACHED, changed("cache_batch_idx", torch.Tensor.long), "cache_batch_idx has dtype int64"),
    (CACHED, {"cache_leftpad": ints(0, 0, 0)}, "cache_leftpad has shape"),
    (CACHED, {"num_splits": -1}, "num_splits is -1"),
    (CACHED, {"v": zeros(2, 2, 2, 64)}, "v has shape"),
    (CACHED, changed("k", torch.Tensor.half), "k has dtype float16"),
    (CACHED, {"k": zeros(2, 9, 2, 64), "v": zeros(2, 9, 2, 64)}, "k has 9 tokens"),
    (CACHED, changed("v_cache", torch.Tensor.half), "v_cache has dtype float16"),
    (CACHED, changed("k_cache", lambda x: x.mT.contiguous().mT), "k_cache .* last stride of 1"),
    (CACHED, changed("k_cache", lambda x: x[:1].expand_as(x)), "k_cache .* may overlap"),
    (CACHED, {"v_cache": lambda x: x["k_cache"]}, "v_cache overlaps k_cache"),
    (CACHED, {"k": lambda x: x["k_cache"][:2, :1]}, "k_cache overlaps k"),
    (CACHED, changed("v_cache", lambda x: x.clone().requires_grad_()), "v_cache is written"),
    (PAGED, {"block_table": None, "k_cache": zeros(1, 8, 2, 64), "v_cache": zeros(1, 8, 2, 64)},
     "k_cache has a batch of 1, but q has 2"),
    (PAGED, {"cache_batch_idx": ints(0, 1)}, "cache_batch_idx cannot .* block_table"),
    (PAGED, {"cache_leftpad": ints(0, 1)}, "cache_leftpad cannot .* block_table"),
    (PAGED, {"block_table": ints(0, 1)}, "block_table has shape"),
    (PAGED, changed("block_table", lambda x: x[:, :1].expand(-1, 2**30)), r"2\^30 entries"),
]  # fmt: skip

# A GPU finds these later.
BAD_INDICES = [
    (PACKED, {"cu_seqlens_q": ints(1, 2, 5)}, r"cu_seqlens_q\[0\] is 1"),
    (PACKED, {"cu_seqlens_q": ints(0, 3, 2)}, r"cu_seqlens_q\[2\] is 2"),
    (PACKED, {"cu_seqlens_k": ints(0, 4, 8)}, r"cu_seqlens_k\[2\] is 8"),
    (PACKED, {"max_seqlen_k": 3, "window_size": (2, 0)}, "max_seqlen_k is 3, but .* 4"),
    (PACKED, {"max_seqlen_q": 1, "causal": True}, "max_seqlen_q is 1, but .* 2"),
    (PACKED_PAGES, {"cu_seqlens_q": ints(0, 3, 2)}, r"cu_seqlens_q\[2\] is 2"),
    (PACKED_PAGES, {"cu_seqlens_k": ints(0, 3, 20), "max_seqlen_k": 17}, "sequence 1 17 keys"),
    (PACKED_PAGES, {"block_table": ints((0, 1), (9, 1))}, r"block_table\[1, 0\] is 9"),
    (TURNED, {"cache_seqlens": ints(99, 99)}, r"cache_seqlens\[.\] is 99"),
    (CACHED, {"cache_seqlens": ints(8, 8)}, r"cache_seqlens\[.\] is 8"),
    (CACHED, {"cache_seqlens": ints(-1, -1)}, r"cache_seqlens\[.\] is -1"),
    (CACHED, {"cache_batch_idx": ints(-1, 4)}, r"cache_batch_idx\[1\] is 4"),
    (CACHED, {"cache_batch_idx": ints(2, 2)}, "cache_batch_idx has 2 twice"),
    (CACHED, {"cache_leftpad": ints(-1, -1)}, r"cache_leftpad\[.\] is -1"),
    (PAGED, {"block_table": ints((0, 6), (6, 2))}, r"block_table\[., .\] is 6"),
    (PAGED, {"block_table": ints((0, 1), (1, 2))}, "block_table has 1 twice"),
]


def mistakes(table):
    ids = [message for _, _, message in table]
    return pytest.mark.parametrize(("case", "changes", "message"), table, ids=ids)


def assert_refused(error, case, changes, message, device):
    arguments = case.make(device)
    arguments = arguments[0] if isinstance(case, Case) else arguments
    function = function_for(arguments)
    arguments |= {name: x(arguments) if callable(x) else x for name, x in changes.items()}

    def caches():
        return {name: arguments[name].detach().nan_to_num() for name in CACHES if name in arguments}

    before = caches()
    with pytest.raises(error, match=message), faults_raised():
        function(**arguments)
    assert_same_bits(caches(), before)


@mistakes(UNSUPPORTED)
def test_what_is_not_supported_is_never_ignored(case, changes, message, device):
    assert_refused(NotImplementedError, case, changes, message, device)


@mistakes(WRONG_TYPES)
def test_wrong_types_are_refused(case, changes, message):
    assert_refused(TypeError, case, changes, message, "cpu")


@mistakes(INCONSISTENT)
def test_inconsistent_arguments_are_refused(case, changes, message, device):
    assert_refused(ValueError, case, changes, message, device)


@mistakes(BAD_INDICES)
def test_invalid_indices_are_refused(case, changes, message, device):
    assert_refused(ValueError, case, changes, message, device)
