"""What only the engines' calls promise: their faults, their checkpoints and their refusals."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sennit
from ops.delta_rule.cases import LIMITS
from ops.serving import records
from ops.serving.records import Batch
from support.checks import assert_same_bits, assert_within, named
from support.faults import refused

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

_STEP = Batch((2, 3, 1), 0, columns=3, spare=1, padded=False)
_PROMPTS = Batch((70, 130, 5), 0, padded=False)
_DELTA, _MAMBA, _CONV = {"K": 16, "V": 24}, {"P": 16, "N": 16}, {"dim": 24}
_WIDE = {"sizes": {"dim": 256}, "pool_dtype": torch.bfloat16}


def _reached(batch, v_first=True):
    """A prefill whose scan reads and writes the slots by itself on an H100."""
    call = records.delta_prefill(replace(batch, sizes={"K": 128, "V": 128, "v_first": v_first}))
    return call.changed(use_beta_sigmoid_in_kernel=True)


# Each call, and the indices whose padding makes a sequence padding.
CALLS = {
    "vLLM": (
        lambda: records.delta_steps(replace(_STEP, sizes=_DELTA), "vLLM"),
        "ssm_state_indices",
    ),
    "SGLang": (
        lambda: records.delta_steps(replace(_STEP, sizes=_DELTA), "SGLang"),
        "ssm_state_indices",
    ),
    "chunks": (lambda: records.delta_prefill(replace(_PROMPTS, sizes=_DELTA)), "ssm_state_indices"),
    "conv step": (lambda: records.conv_step(replace(_STEP, sizes=_CONV)), "conv_state_indices"),
    "conv": (lambda: records.conv_prefill(replace(_PROMPTS, sizes=_CONV)), "cache_indices"),
    "conv step, 256": (lambda: records.conv_step(replace(_STEP, **_WIDE)), "conv_state_indices"),
    "conv, 256": (lambda: records.conv_prefill(replace(_PROMPTS, **_WIDE)), "cache_indices"),
    "chunks, 128": (lambda: _reached(_PROMPTS), "ssm_state_indices"),
    "update": (
        lambda: records.ssd_steps(replace(_STEP, sizes=_MAMBA), "drafts"),
        "state_batch_indices",
    ),
    "moved": (
        lambda: records.ssd_steps(replace(_STEP, sizes=_MAMBA), "moved"),
        "state_batch_indices",
    ),
    "scan": (lambda: records.ssd_prefill(replace(_PROMPTS, sizes=_MAMBA)), "final_state_indices"),
}
OUTPUTS = ("x", "out")


def setting(name, place, value):
    """`value` may be a function of the call's tensors."""

    def edit(tensors):
        tensors[name][place] = value(tensors) if callable(value) else value

    return edit


def first_of(name):
    return lambda tensors: tensors[name].flatten()[0]


def _slot_faults(call):
    name = CALLS[call][1]
    return {
        f"{call}, outside": (call, setting(name, 1, 99), [1], "gives sequence 1 slot 99, but"),
        f"{call}, shared": (call, setting(name, 1, first_of(name)), [0, 1], "to sequences 0 and 1"),
    }


# The call, what spoils it, the sequences that are then faulty, and the words.
FAULTS = {k: v for call in CALLS if call != "moved" for k, v in _slot_faults(call).items()} | {
    f"{call}, count {count}": (
        call,
        setting("num_accepted_tokens", 1, count),
        [1],
        "expected . to 3",
    )
    for call, count in [
        ("vLLM", 0),
        ("vLLM", 4),
        ("conv step", 0),
        ("conv step", 4),
        ("conv step, 256", 0),
        ("conv step, 256", 4),
        ("update", -1),
    ]
}
FAULTS |= {
    f"{call}, too long": (call, setting(offsets, 1, 1), [1], "sequence 1 has 4 tokens, but")
    for call, offsets in [
        *((call, "cu_seqlens") for call in ("vLLM", "SGLang", "update")),
        ("conv step", "query_start_loc"),
        ("conv step, 256", "query_start_loc"),
    ]
}
FAULTS |= {
    f"checkpoint {offset}": ("chunks", setting("checkpoint_offsets", 1, offset), [1], "below 130")
    for offset in (65, 192)
}
FAULTS |= {
    "row outside": ("SGLang", setting("intermediate_state_indices", 1, 4), [1], "buffer has 4"),
    "shared row": ("SGLang", setting("intermediate_state_indices", 1, 0), [0, 1], "gives row 0"),
    "a source that another writes": (
        "moved",
        setting("dst_state_batch_indices", 1, first_of("state_batch_indices")),
        [0, 1],
        "to sequences 0 and 1",
    ),
}


def pools(call):
    return {name: x for name, x in call.writes().items() if name not in OUTPUTS}


def output(call):
    returned = call.forward()
    return call.arguments["out"] if returned is None else returned


@named(FAULTS)
def test_a_faulty_sequence_gets_nan_and_stores_nothing(case, device):
    name, spoil, faulty, words = case
    bad, slots = CALLS[name][0](), CALLS[name][1]
    spoil(bad.tensors)
    with pytest.raises(ValueError, match=words) as caught:
        bad.to("cpu").forward()
    call, padded = bad.to(device), bad.to(device)
    with refused(re.escape(str(caught.value))):
        got = output(call)
    if device == "cuda":
        padded.arguments[slots][faulty] = -1
        want = output(padded)
        assert torch.equal(got.nan_to_num(), want)
        assert got.isnan().any()
    assert_same_bits(pools(call), pools(padded))


@pytest.mark.parametrize("name", CALLS)
def test_bad_offsets_spoil_the_call(name, device):
    call = CALLS[name][0]().to(device)
    argument = "query_start_loc" if name.startswith("conv") else "cu_seqlens"
    call.arguments[argument][2], before, results = 1000, pools(call), []
    with refused(rf"{argument}\[2\] is 1000"):
        results.append(output(call))
    assert all(x.isnan().all() for x in results)
    assert len(results) == (device == "cuda")
    assert_same_bits(pools(call), before)


def test_a_scan_with_bad_chunks_stores_nothing(device):
    call = CALLS["scan"][0]().to(device)
    call.arguments["last_chunk_indices"][1], before = 1000, pools(call)
    with refused(r"last_chunk_indices\[1\] is 1000"):
        call.forward()
    assert_same_bits(pools(call), before)


def test_sequences_may_share_a_source_that_none_writes(device):
    call = CALLS["moved"][0]()
    call.arguments["state_batch_indices"][1] = call.arguments["state_batch_indices"][0]
    call.check(device)


def test_a_count_of_zero_reads_the_first_column_in_mamba(device):
    call = CALLS["update"][0]()
    call.arguments["num_accepted_tokens"].zero_()
    call.check(device)


@pytest.mark.parametrize("scalar_gate", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_a_checkpoint_resumes_a_prompt_without_a_pool(scalar_gate, packed, route):
    function = sennit.chunk_gated_delta_rule if scalar_gate else sennit.chunk_kda
    batch = Batch((150, 150), 0, packed=packed, padded=False)
    given = records.delta_prefill(batch, scalar_gate).to(route.device).arguments
    del given["ssm_state_indices"], given["has_initial_state"]
    given["initial_state"], given["checkpoint_offsets"][0] = given["initial_state"][:2], -1
    untouched = given["checkpoint_state"][0].clone()
    o, final = function(**given, output_final_state=True)
    assert torch.equal(given["checkpoint_state"][0], untouched)

    state = given.pop("checkpoint_state")[1:]
    del given["checkpoint_offsets"]
    assert all(map(torch.equal, (o, final), function(**given, output_final_state=True)))
    tail = {name: given[name][-1:, -22:] for name in ("q", "k", "v", "g", "beta")}
    rest = given | tail | {"initial_state": state, "cu_seqlens": None}
    resumed, last = function(**rest, output_final_state=True)
    got, want = {"o": resumed, "final_state": last}, {"o": o[-1:, -22:], "final_state": final[1:]}
    assert_within(got, want, LIMITS)


def test_the_history_keeps_the_bits_of_the_tokens(device):
    call = records.conv_prefill(replace(_PROMPTS, sizes=_CONV, pool_dtype=torch.bfloat16))
    assert torch.equal(call.to(device).run()["conv_states"].cpu(), call.exact()["conv_states"])


def _plain_update(device, length, tokens, last, index_dtype, count=5):
    generator = torch.Generator().manual_seed(0)
    x, state, weight = (
        torch.randn(shape, generator=generator).bfloat16().to(device)
        for shape in [(count, tokens, 256), (count + 2, length, 256), (256, 4)]
    )
    slots = torch.randperm(count + 2, generator=generator)[:count].to(device, index_dtype)
    slots[1] = -1
    state = state.mT.contiguous() if last else state.mT
    return {"x": x.mT, "conv_state": state, "weight": weight, "conv_state_indices": slots}


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("length", "tokens"), [(3, 1), (4, 1), (5, 1), (5, 2), (3, 6)])
def test_a_plain_update_has_the_same_bits_at_any_width(length, tokens, last):
    wide, narrow = (_plain_update("cuda", length, tokens, last, torch.int64) for _ in range(2))
    out = sennit.causal_conv1d_update(**wide, activation="silu")
    part = {name: narrow[name][:, :24] for name in ("x", "conv_state")}
    part["weight"] = narrow["weight"][:24]
    assert torch.equal(out[:, :24], sennit.causal_conv1d_update(**narrow | part, activation="silu"))
    assert torch.equal(wide["conv_state"][:, :24], part["conv_state"])


@pytest.mark.gpu
@pytest.mark.parametrize("bad", ["shared", "past 32 bits"])
def test_a_large_batch_of_updates_finds_its_faults(bad):
    given = _plain_update("cuda", 3, 1, False, torch.int64, count=300)
    slots, before = given["conv_state_indices"], given["conv_state"].clone()
    slot = int(slots[0 if bad == "shared" else 299])
    slots[299] = slot if bad == "shared" else slot + (1 << 32)
    with refused("conv_state_indices"):
        out = sennit.causal_conv1d_update(**given)
    faulty = out.isnan().flatten(1).any(1).nonzero().flatten().tolist()
    assert faulty == ([0, 299] if bad == "shared" else [299])
    assert torch.equal(given["conv_state"][slot], before[slot])


_EIGHT_BITS = torch.zeros(1, dtype=torch.float8_e4m3fn)
REFUSALS = {
    "trees": ("SGLang", {"retrieve_parent_token": torch.zeros(3, 3)}, "retrieve_parent_token"),
    "stochastic rounding": ("update", {"enable_stochastic_rounding": True}, "round to nearest"),
    "8 bits in Mamba-2": ("update", {"state": _EIGHT_BITS}, "8 bits"),
    "8 bits in a delta rule": ("vLLM", {"initial_state": _EIGHT_BITS}, "8 bits"),
    "two null slots": ("conv", {"pad_slot_id": 3}, "only one slot"),
    "all states": ("chunks", {"return_intermediate_states": True}, "checkpoint_offsets"),
}


@named(REFUSALS)
def test_what_is_not_served_says_so(case):
    name, changes, words = case
    with pytest.raises(NotImplementedError, match=words):
        CALLS[name][0]().changed(**changes).forward()


def _every_kernel():
    half, bf16 = torch.float16, torch.bfloat16
    step, prompts = replace(_STEP, padded=True), replace(_PROMPTS, padded=True)
    for K, V, v_first, pool in [
        (128, 128, True, torch.float32),
        (128, 128, True, bf16),
        (24, 40, True, half),
        (24, 40, False, bf16),
        (136, 8, True, half),
        (136, 8, False, bf16),
    ]:
        batch = replace(step, sizes={"K": K, "V": V, "v_first": v_first}, pool_dtype=pool)
        yield from (records.delta_steps(batch, form) for form in ("vLLM", "SGLang"))
    for dtype, pool, last in (bf16, bf16, 0), (half, half, 0), (bf16, bf16, 1), (half, bf16, 0):
        sizes = {"sizes": {"dim": 24, "columns_last": last}, "dtype": dtype, "pool_dtype": pool}
        yield records.conv_step(replace(step, **sizes))
        yield records.conv_prefill(replace(prompts, **sizes))
    for last in False, True:
        sizes = {"sizes": {"dim": 1280, "columns_last": last}, "pool_dtype": bf16}
        yield records.conv_step(replace(step, **sizes))
        yield records.conv_prefill(replace(prompts, **sizes))
        yield records.conv_step(Batch((9, 2, 0, 5), 0, **sizes), drafts=False)
        for columns in 1, 2:
            yield records.conv_step(
                Batch((1,) * 5, 0, columns, packed=False, **sizes), drafts=False
            )
    yield _reached(prompts)
    yield _reached(Batch((70, 70, 70), 1, packed=False), v_first=False)
    yield records.ssd_prefill(replace(prompts, sizes={"P": 64, "N": 128}))
    for dtype, pool, P in [(bf16, bf16, 16), (bf16, torch.float32, 16), (half, half, 16),
                           (half, torch.float32, 16), (bf16, bf16, 5)]:  # fmt: skip
        sizes = {"sizes": {"P": P, "N": 41 + 3 * (P == 16)}, "dtype": dtype, "pool_dtype": pool}
        yield records.ssd_steps(replace(step, **sizes), "drafts")
    yield records.ssd_prefill(replace(prompts, sizes={"P": 5, "N": 3}))
    yield records.delta_prefill(replace(prompts, sizes=_DELTA, pool_dtype=bf16))


@pytest.mark.sanitizer
def test_every_kernel_stays_in_bounds():
    for call in _every_kernel():
        call.check("cuda")


@pytest.mark.gpu
def test_a_prompt_that_is_cut_in_pieces_reaches_its_slot():
    given = _reached(Batch((4100, 3), 0, padded=False)).to("cuda").arguments
    del given["checkpoint_offsets"], given["checkpoint_state"], given["has_initial_state"]
    pool, slots = given["initial_state"], given.pop("ssm_state_indices")
    plain = given | {
        "initial_state": pool[slots],
        "output_final_state": True,
        "null_block_id": None,
    }
    want = sennit.chunk_gated_delta_rule(**plain)
    o, _ = sennit.chunk_gated_delta_rule(**given, ssm_state_indices=slots)
    assert all(map(torch.equal, (o, pool[slots]), want))


def test_the_guide_runs():
    guide = Path(__file__).parents[3] / "docs" / "guides" / "serving.md"
    (example,), names = re.findall(r"```python\n(.*?)```", guide.read_text(), re.DOTALL), {}
    exec(example, names)
    assert names["pool"].flatten(1).any(1).tolist() == [False, *[True] * 6, False]
