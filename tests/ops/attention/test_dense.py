"""`flash_attn_func`: its results, masks, views and autograd."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import sennit
from ops.attention import reference
from ops.attention.cases import HALVES, TUNED_SIZES, Case, assert_close, check, exact, run
from support.checks import assert_same_bits, assert_within, named, only

REPEATABLE = Case(batch=2, queries=70, causal=True, deterministic=True)


def test_the_reference_agrees_with_torch():
    arguments, _ = Case(queries=9, keys=9).make()
    q, k, v = (arguments[name].double() for name in "qkv")
    band = torch.ones(9, 9).tril().triu(-3).bool()
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    want = scaled_dot_product_attention(*heads_first, attn_mask=band, enable_gqa=True)
    out, _ = reference.dense(q, k, v, causal=True, window_size=(3, 5))
    torch.testing.assert_close(out, want.transpose(1, 2))


def test_signatures_are_those_of_flash_attn():
    options = "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
    rest = f"{options}, alibi_slopes=None, deterministic=False, return_attn_probs=False"
    for function, want in {
        sennit.flash_attn_func: f"q, k, v, {rest}, learnable_sink=None, cp_context=None",
        sennit.flash_attn_varlen_func: "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, "
        f"max_seqlen_k, {rest}, block_table=None, learnable_sink=None",
        sennit.flash_attn_with_kvcache: "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, "
        "rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, "
        "block_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False, "
        "learnable_sink=None",
    }.items():
        parameters = inspect.signature(function).parameters.values()
        assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == want


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("sizes", TUNED_SIZES, ids=str)
def test_tuned_sizes_are_accurate(sizes, dtype, route):
    check(Case(queries=140, heads=2, key_heads=1, sizes=sizes, dtype=dtype, causal=True), route)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(8, 8), (24, 40), (96, 96), (136, 256), (256, 8)], ids=str)
def test_other_sizes_are_accurate(sizes, dtype, route):
    check(Case(queries=70, keys=140, sizes=sizes, dtype=dtype, causal=True), route)


@named(
    {
        "full": Case(batch=2),
        "causal": Case(batch=2, queries=300, causal=True),
        "causal, fewer queries": Case(queries=37, keys=290, causal=True),
        "causal, more queries": Case(queries=290, keys=37, causal=True),
        "one query": Case(batch=3, queries=1, keys=200, causal=True),
        "sliding": Case(queries=400, window=(49, 0)),
        "causal overrides the right": Case(causal=True, window=(20, 30)),
        "both sides": Case(queries=200, keys=330, window=(140, 7)),
        "left only": Case(queries=300, keys=200, window=(5, -1)),
        "right only": Case(queries=300, keys=140, window=(-7, 3)),
        "keys that nobody sees": Case(queries=20, keys=420, window=(30, 0)),
        "wider than the sequence": Case(window=(2**40, 149)),
        "hides one key on each side": Case(queries=9, window=(7, 7)),
        "softcap": Case(softcap=3.0, spread=2.0, causal=True),
        "softcap of Gemma": Case(softcap=50.0, window=(64, 0), dtype=torch.float16),
        "scale": Case(scale=0.02),
        "deterministic": Case(queries=300, causal=True, deterministic=True),
        "no groups": Case(heads=3, key_heads=3),
        "9 heads on 3": Case(heads=9, key_heads=3, causal=True),
        "6 heads on 1": Case(heads=6, key_heads=1, window=(40, 9)),
    }
)
def test_every_option_is_accurate(case, route):
    check(case, route)


@pytest.mark.untuned
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_a_scale_of_any_sign_keeps_the_mask(scale, route):
    check(Case(scale=scale, causal=True), route)


@pytest.mark.parametrize("length", [1, 63, 64, 65, 127, 128, 129, 193, 257])
def test_awkward_lengths_are_accurate(length, route):
    check(Case(queries=length, causal=length % 2 == 1), route)


@named({"batch": Case(batch=0), "queries": Case(queries=0, keys=5), "keys": Case(keys=0)})
def test_empty_calls_give_zeros(case, route):
    arguments, do = case.make(route.device)
    got = run(arguments, do)
    assert got["out"].shape == do.shape
    assert got["blind"].all()
    assert not any(got[name].any() for name in ("out", "dq", "dk", "dv"))


def test_rows_that_see_no_key_are_exactly_zero_and_add_nothing(route):
    arguments, do = Case(queries=300, keys=100, causal=True, deterministic=True).make(route.device)
    got = run(arguments, do)
    assert got["blind"][..., :200].all()
    assert not got["out"][:, :200].any()
    assert not got["dq"][:, :200].any()
    arguments["q"][:, :200] *= 100
    do[:, :200] *= 100
    assert_same_bits(run(arguments, do), got)


def test_later_tokens_change_no_bit_of_earlier_outputs(route):
    arguments, _ = Case(queries=300, causal=True).make(route.device)
    before = run(arguments)["out"]
    for name in "qkv":
        arguments[name][:, 69:] *= -8
    assert_same_bits({"out": run(arguments)["out"][:, :69]}, {"out": before[:, :69]})


def test_nan_stays_in_its_own_sequence_and_group(route):
    arguments, do = REPEATABLE.make(route.device)
    want = run(arguments, do)
    for x in (arguments["q"], arguments["k"], arguments["v"], do):
        x[1] = x[:, :, x.shape[2] // 2 :] = torch.nan
    got = run(arguments, do)
    assert got["out"][1].isnan().all()
    names = ("out", "dq", "dk", "dv")
    kept = [{n: r[n][0, :, : r[n].shape[2] // 2] for n in names} for r in (got, want)]
    assert_same_bits(*kept)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("trend", [-1, 1], ids=["falling", "rising"])
def test_scores_far_from_zero_do_not_overflow(trend, dtype, route):
    """Scores move from 0 to 200 in size along the keys, so a running maximum must follow."""
    arguments, do = Case(queries=70, keys=500, dtype=dtype).make(route.device)
    arguments["q"][..., 0] = 16
    arguments["k"][..., 0] = torch.linspace(0, 100 * trend, 500, device=route.device)[:, None]
    got, want = run(arguments, do), exact(arguments, do)
    assert_close(only(got, "out", "lse", "dk", "dv"), only(want, "out", "lse", "dk", "dv"))
    assert got["dq"].isfinite().all()


def test_scores_that_are_all_very_negative_still_sum_to_one(route):
    arguments, do = Case(queries=70, causal=True).make(route.device)
    arguments["q"][..., 0], arguments["k"][..., 0] = 40, -40
    got, want = run(arguments, do), exact(arguments, do)
    assert_close(only(got, "out", "lse", "dk", "dv"), only(want, "out", "lse", "dk", "dv"))
    assert got["dq"].isfinite().all()


def test_nearly_repeated_keys_are_accurate(route):
    """What the keys share cancels in dq, but its rounding does not: dq has a limit of its own."""
    arguments, do = Case(queries=40, keys=1000, causal=True).make(route.device)
    arguments["k"] = arguments["k"][:, :1] + 0.1 * arguments["k"]
    got, want = run(arguments, do), exact(arguments, do)
    assert_within({"dq": got.pop("dq")}, {"dq": want.pop("dq")}, {"dq": 5e-2})
    assert_close(got, want)


def test_a_group_is_summed_before_it_is_rounded(route):
    """Two heads of a group nearly cancel in dv, and rounding each alone would swamp the rest."""
    arguments, do = Case(heads=2, key_heads=1).make(route.device)
    arguments["q"][:, :, 1] = arguments["q"][:, :, 0]
    do[:, :, 1] = -do[:, :, 0] * (1 + 2**-5)
    got, want = run(arguments, do), exact(arguments, do)
    assert_close(only(got, "out", "dv"), only(want, "out", "dv"))


@pytest.mark.parametrize("array", [torch.tensor, np.array, lambda pair: tuple(torch.tensor(pair))])
def test_a_window_may_be_a_tensor(array, route):
    arguments, _ = Case(window=(20, 3)).make(route.device)
    assert_same_bits(run(arguments | {"window_size": array((20, 3))}), run(arguments))


@pytest.mark.parametrize("array", [torch.tensor, lambda pair: tuple(torch.tensor(pair))])
def test_a_compiled_call_follows_a_window_that_is_a_tensor(array):
    arguments, _ = Case(queries=9).make()
    compiled = torch.compile(sennit.flash_attn_func, backend="aot_eager")
    for window in [(2, 1), (0, 3)]:
        want = sennit.flash_attn_func(**arguments | {"window_size": window})
        assert torch.equal(compiled(**arguments | {"window_size": array(window)}), want)


def test_one_tensor_may_be_all_three_inputs(route):
    arguments, do = Case(key_heads=4, spread=0.3).make(route.device)
    x = arguments["q"].requires_grad_()
    want = exact(arguments | {"k": x, "v": x}, do)
    out = sennit.flash_attn_func(x, x, x)
    out.backward(do)
    total = want["dq"] + want["dk"] + want["dv"]
    assert_close({"out": out.detach(), "dq": x.grad}, {"out": want["out"], "dq": total})


@pytest.mark.parametrize("training", [False, True])
def test_the_results_are_those_that_were_asked_for(training, route):
    arguments, _ = replace(REPEATABLE, dtype=torch.float16).make(route.device)
    arguments["q"].requires_grad_(training)
    alone = sennit.flash_attn_func(**arguments)
    out, lse, mask = sennit.flash_attn_func(**arguments, return_attn_probs=True)
    assert torch.equal(alone, out)
    assert (out.dtype, out.requires_grad) == (torch.float16, training)
    assert (lse.dtype, lse.shape, lse.requires_grad) == (torch.float32, (2, 4, 70), False)
    assert (mask.shape, mask.device) == ((0,), out.device)
    with torch.no_grad():
        assert sennit.flash_attn_func(**arguments).grad_fn is None


@pytest.mark.gpu
def test_leaving_the_tuned_route_warns_and_the_backward_follows(monkeypatch):
    monkeypatch.delenv("SENNIT_ROUTE", raising=False)
    monkeypatch.setattr(sennit._core.trace, "_reasons_warned_of", set())
    with sennit.trace() as calls, pytest.warns(RuntimeWarning, match="flash_attn_func"):
        run(*Case(dtype=torch.float32).make("cuda"))
    assert [call.route for call in calls] == ["portable", "portable"]
