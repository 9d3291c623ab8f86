"""Sizes at which the GPU routes change their arrangement, or 16 and 32 bits run out."""

from dataclasses import replace

import pytest
import torch

import sennit
from ops.delta_rule.cases import (
    PER_TOKEN,
    REPEATED_KEY_LIMITS,
    Case,
    assert_close,
    both_rules,
    chunked,
    differentiate,
    exact,
    gdn,
    recurrent,
    run,
)
from support.checks import (
    assert_repeats_under_load,
    assert_same_bits,
    named,
    offsets,
    only,
    require_memory,
)

# Slow decay and small writes: the state carries over thousands of tokens, so over any cut.
LASTING = {"regime": "slow", "beta_mean": -3.0}
NO_TOKENS = Case(tokens=0, state=False)
RAGGED = (1300, 547, 2048, 963, 271, 3063)


@pytest.mark.large
@named(
    {
        "1 x 16k": Case(tokens=16384, heads=1, **LASTING),
        "3 x 16k, ragged": Case(tokens=16001, regime="slow", v_first=True),
        "4 x 8k, no state": Case(tokens=8192, heads=4, state=False, **LASTING),
        "16 x 4k": Case(tokens=4096, heads=16, **LASTING),
        "batch, grouped": Case(batch=2, tokens=4100, heads=2, group=3, **LASTING),
        "unbounded": Case(tokens=4500, heads=4, regime="unbounded slow", g_dtype=torch.float32),
        "resets": Case(tokens=4096, regime="resets"),
        "packed": Case(lengths=RAGGED, heads=4, **LASTING),
        "packed, one long": Case(lengths=(5, 0, 12001, 70), spare=300, heads=2, **LASTING),
        "packed, two long": Case(lengths=(4097, 4095), heads=8, regime="slow", v_first=True),
        "32 pairs": Case(tokens=2048, heads=32, **LASTING),
        "66 pairs": Case(batch=2, tokens=700, heads=33, regime="slow"),
        "96 pairs": Case(tokens=600, heads=96),
        "132 pairs": Case(batch=4, tokens=330, heads=33, regime="slow"),
        "133 pairs": Case(batch=7, tokens=330, heads=19, regime="slow", v_first=True),
        "288 pairs, packed": Case(lengths=(130, 55, 0, 257, 27, 320), spare=70, heads=48),
        "300 pairs, grouped": Case(batch=5, tokens=200, heads=20, group=3, regime="unbounded"),
        "160 pairs, mixed paths": Case(batch=5, tokens=200, heads=32, regime="mixed paths"),
        "160 pairs, nothing fused": Case(
            batch=5, tokens=200, heads=32, norm=False, gate=False, sigmoid=False, state=False
        ),
        "GDN, Qwen3.5 16/16": gdn(tokens=4096, heads=16, group=1, **LASTING),
        "GDN, Qwen3.5 16/32": gdn(
            tokens=2100, heads=16, gate=False, sigmoid=False, g_dtype=torch.float32, state=False
        ),
        "GDN, Qwen3.5 16/48": gdn(
            batch=3, tokens=330, heads=16, group=3, regime="slow", v_first=True
        ),
        "GDN, Qwen3.5 16/64": gdn(lengths=(130, 55, 0, 757, 27, 320), spare=70, heads=16, group=4),
        "GDN, 4 x 16k, ragged": gdn(tokens=16001, v_first=True, **LASTING),
        "GDN, 5 to a group": gdn(tokens=2100, group=5, **LASTING),
        "GDN, 16 to a group": gdn(lengths=(70, 0, 2000), spare=9, group=16, regime="slow"),
        "GDN, groups across waves": gdn(batch=7, tokens=700, heads=11, group=4, regime="slow"),
        "GDN, batch": gdn(batch=2, tokens=4100, group=3, **LASTING),
        "GDN, resets": gdn(tokens=4096, regime="resets"),
        "GDN, packed": gdn(lengths=RAGGED, **LASTING),
        "GDN, short pieces": gdn(tokens=1030, heads=16, group=1, **LASTING),
        "GDN, packed, alone": gdn(lengths=(1900,), spare=150, heads=16, group=3, **LASTING),
        "GDN, packed, left whole": gdn(lengths=(700, 0, 530, 900), spare=9, **LASTING),
        "GDN, packed, one long": gdn(lengths=(5, 0, 12001, 70), spare=300, **LASTING),
    }
)
def test_every_arrangement_is_accurate(case, route):
    arguments, do, dstate = case.make(route.device)
    want = exact(arguments, do, dstate, blocked=True)
    assert_close(run(arguments, do, dstate), want)
    assert_close(run(arguments), only(want, "o", "final_state"))


@pytest.mark.large
@named(
    {
        "cut": gdn(tokens=8100, heads=4, group=4, regime="slow"),
        "several waves": gdn(lengths=RAGGED, spare=30, heads=17, group=3, regime="slow"),
    }
)
def test_heads_that_share_keys_add_up_in_a_fixed_order(case, route):
    call = case.make(route.device)
    first = run(*call)
    for _ in range(10):
        assert_same_bits(run(*call), first)


@pytest.mark.large
@both_rules(Case(tokens=4096, regime="slow", repeated_keys=True, beta_mean=5.4))
def test_nearly_repeated_keys_stay_accurate_on_a_long_sequence(case, route):
    call = case.make(route.device)
    assert_close(run(*call), exact(*call, blocked=True), REPEATED_KEY_LIMITS)


@pytest.mark.large
@named(
    {
        "few pairs": Case(tokens=8192, heads=2, **LASTING),
        "many pairs": Case(tokens=300, heads=140),
        "GDN, few pairs": gdn(tokens=8192, heads=1, **LASTING),
        "GDN, many pairs": gdn(tokens=300, heads=70),
    }
)
def test_later_tokens_change_no_bit_of_earlier_outputs(case, route):
    arguments, _, _ = case.make(route.device)
    cut = case.tokens * 2 // 3
    before = run(arguments)["o"]
    for name in PER_TOKEN:
        arguments[name][:, cut:] *= -8
    assert_same_bits({"o": run(arguments)["o"][:, :cut]}, {"o": before[:, :cut]})


@pytest.mark.large
@named(
    {
        "few pairs": Case(lengths=(4100, 70, 4030), spare=90, heads=2, **LASTING),
        "many pairs": Case(lengths=(130, 70, 100), spare=90, heads=48),
        "GDN, few pairs": gdn(lengths=(4100, 70, 4030), spare=90, heads=1, **LASTING),
        "GDN, many pairs": gdn(lengths=(130, 70, 100), spare=90, heads=24),
    }
)
def test_nan_stays_in_its_sequence(case, route):
    arguments, do, dstate = case.make(route.device)
    _, start, end, last = offsets(case.lengths).tolist()

    def others():
        got = run(arguments, do, dstate)
        names = ("o", *(f"d{name}" for name in PER_TOKEN))
        kept = {name: torch.cat([got[name][:, :start], got[name][:, end:]], 1) for name in names}
        return kept | {name: got[name][::2] for name in ("final_state", "dinitial_state")}

    clean = others()
    for x in (do, *only(arguments, *PER_TOKEN).values()):
        x[:, start:end] = x[:, last:] = torch.nan
    assert_same_bits(others(), clean)


def assert_last_rows_are_right(case, route, sequences, tokens, heads, packed, K=128, V=128):
    """Trains on too much to check whole: all must be written, and the last rows accurate.

    At the usual decay nothing outlasts 256 tokens, so a window of 512 determines its second half.
    """
    shape = (1, sequences * tokens) if packed else (sequences, tokens)
    generator = torch.Generator(route.device).manual_seed(0)
    noise = torch.empty(
        sequences * tokens + 4, heads, 128, dtype=torch.bfloat16, device=route.device
    )
    noise.normal_(generator=generator)
    # Shifted views of one buffer save gigabytes.
    q, k, v, g, do = (noise[i : i + sequences * tokens].unflatten(0, shape) for i in range(5))
    q, k, v, do = q[..., :K], k[..., :K], v[..., :V], do[..., :V]
    g = g[..., 0] if case.scalar_gate else g[..., :K]
    arguments, _, _ = replace(case, heads=heads, K=K, V=V).make(route.device)
    arguments |= {"q": q, "k": k, "v": v, "g": g, "beta": v[..., 0].contiguous()}
    arguments["output_final_state"] = False
    packing = {"cu_seqlens": offsets([tokens] * sequences).to(route.device)} if packed else {}

    window = min(tokens, 512)
    kept = window if window == tokens else window // 2
    tail = arguments | {name: arguments[name][-1:, -window:, -1:] for name in PER_TOKEN}
    tail |= {name: arguments[name][-1:] for name in ("A_log", "dt_bias")}
    want = exact(tail, do[-1:, -window:, -1:], blocked=True)

    def check(got):
        assert [name for name, x in got.items() if not x.sum().isfinite()] == []
        assert_close(
            {name: x[-1:, -kept:, -1:] for name, x in got.items()},
            {name: want[name][:, -kept:] for name in got},
        )

    check(run(arguments | packing))
    if tokens < 4096:
        check(run(arguments | packing, function=recurrent))
    torch.cuda.empty_cache()
    check(run(arguments | packing, do, wrt=PER_TOKEN))


@pytest.mark.large(alone=True)
@pytest.mark.parametrize(
    ("sequences", "tokens", "heads", "packed"),
    [(66_000, 3, 1, False), (66_000, 3, 1, True), (1030, 4096, 1, True), (2100, 3, 32, False)],
    ids=["batch", "packed sequences", "chunks", "batch-heads"],
)
@both_rules(NO_TOKENS)
def test_counts_past_65535_are_right(case, sequences, tokens, heads, packed, route):
    require_memory(40)
    assert_last_rows_are_right(case, route, sequences, tokens, heads, packed)


@pytest.mark.large(alone=True)
@both_rules(NO_TOKENS)
def test_tensors_past_2_to_the_31_elements_are_right(case, route):
    require_memory(80)
    # The portable route's fp32 tapes fit the card only if keys and values are large in turn.
    for K, V in [(128, 128)] if route.name == "hopper" else [(128, 16), (16, 128)]:
        assert_last_rows_are_right(case, route, 513, tokens=1024, heads=32, packed=True, K=K, V=V)


@pytest.mark.large
@both_rules(Case(batch=2, tokens=70))
def test_strides_past_2_to_the_31_elements_are_right(case, route):
    arguments, do, dstate = case.make(route.device)
    storage = do.new_empty(2, 2**31 + 128)
    slots = storage[:, : 5 * do[0].numel()].view(2, 5, *do.shape[1:]).unbind(1)
    places = (*slots[1:4], slots[4][..., 0] if case.scalar_gate else slots[4])
    far = {name: slot.copy_(arguments[name]) for name, slot in zip("qkvg", places, strict=True)}
    assert_same_bits(run(arguments | far, slots[0].copy_(do), dstate), run(arguments, do, dstate))


@pytest.mark.large
@pytest.mark.untuned
def test_a_pool_past_2_to_the_31_elements_is_right(route):
    arguments, _, _ = Case(tokens=1, heads=4, state_dtype=torch.bfloat16).make(route.device)
    state, last = arguments["initial_state"], 2**15 + 1
    pool = state.new_empty(last + 1, *state.shape[1:])
    pool[last:] = state
    indices = torch.tensor([last], dtype=torch.int32, device=route.device)
    o, _ = sennit.fused_recurrent_kda(
        **arguments | {"initial_state": pool}, ssm_state_indices=indices
    )
    assert_close({"o": o, "final_state": pool[last:]}, exact(arguments))


@pytest.mark.large
@named(
    {
        "many pairs": Case(lengths=(200, 0, 65, 130, 31), heads=16, group=2, regime="mixed paths"),
        "few pairs": Case(tokens=2048, heads=2, regime="slow"),
        "GDN, many pairs": gdn(lengths=(200, 0, 65, 130, 31), heads=16),
        "GDN, few pairs": gdn(tokens=2048, heads=1, regime="slow"),
    }
)
def test_100_calls_under_load_give_the_same_bits(case, route):
    call = case.make(route.device)
    assert_repeats_under_load(lambda: differentiate(chunked, *call))
