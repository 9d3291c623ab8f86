"""A patched model trains as the plain one does, and a packed row as its sequences would alone."""

from functools import partial
from itertools import accumulate

import peft
import pytest
import torch

import sennit.hf
from hf_cases import (
    MODELS,
    WITHOUT_OUR_ATTENTION,
    assert_equal_in_fp32,
    build,
    every_model,
    one_of_each,
    operations,
    padding,
    patched,
    plain,
    results,
    tokens,
    train,
)
from sennit._cli.bench.reference import relative_error
from support.checks import assert_within, offsets

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

PACKING = [name for name in MODELS if name != "glm5_next"]


def expected_operations(name, attention="flash_attn_func"):
    forward = {"causal_conv1d_fn", MODELS[name][2][0]} if MODELS[name][2] else set()
    forward |= set() if name in WITHOUT_OUR_ATTENTION else {attention}
    return forward | {f"{op}_backward" for op in forward}


def pooled(run, model, batches):
    """The results for several batches, stacked.

    A gradient such as A_log's has two elements. From one batch its rounding error is so few draws
    that two equally exact models often differ threefold in it.
    """
    each = [run(model, input_ids) for input_ids in batches]
    return {name: torch.stack([found[name] for found in each]) for name in each[0]}


def batches_of(rows, length, device):
    count = 6 if device == "cuda" else 1
    return tokens(count * rows, length, device).split(rows)


def assert_within_rounding(got, rounded, exact):
    """No further from fp32 than three times the plain model is in bf16, or than 2%."""
    __tracebackhide__ = True
    limits = {name: max(3 * relative_error(rounded[name], x), 2e-2) for name, x in exact.items()}
    assert_within(got, exact, limits)


@every_model
def test_logits_and_gradients_equal_the_plain_model(name, device):
    input_ids, model = tokens(2, 70, device), patched(name, device)
    with sennit.trace() as calls:
        got = train(model, input_ids)
    assert operations(calls) == expected_operations(name)
    assert_equal_in_fp32(got, train(plain(name, device), input_ids))


@pytest.mark.gpu
@every_model
def test_bf16_is_within_rounding(name):
    batches = batches_of(2, 300, "cuda")
    with sennit.trace() as calls:
        got = pooled(partial(train, use_cache=False), patched(name, "cuda").bfloat16(), batches)
    assert operations(calls) == expected_operations(name)
    rounded = pooled(train, plain(name, "cuda").bfloat16(), batches)
    assert_within_rounding(got, rounded, pooled(train, plain(name, "cuda"), batches))


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "falcon_h1", "llama"])
def test_autocast_is_within_rounding(name, device):
    batches = batches_of(2, 70, device)

    def under_autocast(model, input_ids):
        with torch.autocast(device, torch.bfloat16):
            logits = model(input_ids).logits
        return results(model, logits.flatten(0, 1), input_ids.flatten())

    with sennit.trace() as calls:
        got = pooled(under_autocast, patched(name, device), batches)
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        assert "portable" not in {call.route for call in calls}
    rounded = pooled(under_autocast, plain(name, device), batches)
    assert_within_rounding(got, rounded, pooled(train, plain(name, device), batches))


@every_model
def test_padding_on_either_side_with_checkpointing(name, device):
    input_ids, mask = tokens(3, 20, device), padding([(5, 0), (0, 8), (0, 0)], 20, device)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).masked_fill(mask < 1, 1)}
    model = patched(name, device)
    model.gradient_checkpointing_enable()
    with sennit.trace() as calls:
        got = train(model, input_ids, **inputs)
    assert operations(calls) == expected_operations(name, "flash_attn_varlen_func")
    assert_equal_in_fp32(got, train(plain(name, device), input_ids, **inputs))


@pytest.mark.parametrize("name", ["qwen3_5", "mistral"])
def test_padding_on_the_right_moves_no_token(name, device):
    input_ids, mask = tokens(2, 20, device), padding([(0, 8), (0, 0)], 20, device)
    model = patched(name, device)
    with sennit.trace() as calls:
        got = train(model, input_ids, attention_mask=mask)
    assert operations(calls) == expected_operations(name)
    assert_equal_in_fp32(got, train(plain(name, device), input_ids, attention_mask=mask))


def test_attention_that_is_not_causal(device):
    input_ids = tokens(2, 20, device)
    inputs = {"attention_mask": padding([(0, 8), (0, 0)], 20, device), "is_causal": False}
    got = train(patched("mistral", device), input_ids, **inputs)
    assert_equal_in_fp32(got, train(plain("mistral", device), input_ids, **inputs))


def describe(rows, way, device):
    """The model's inputs that say that rows hold sequences of these lengths."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(device)
    if way == "position_ids":
        return {"position_ids": positions}
    if way == "seq_idx":
        return {"seq_idx": (positions == 0).cumsum(1).int() - 1}
    ends = offsets([n for row in rows for n in row]).to(device)
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 99, "max_length_k": 99}


def separately(model, input_ids, lengths):
    pieces = input_ids.flatten().split(lengths)
    logits = torch.cat([model(input_ids=piece[None]).logits[0] for piece in pieces])
    return results(model, logits, input_ids.flatten())


@pytest.mark.parametrize("name", PACKING)
def test_a_packed_row_equals_separate_runs(name, device):
    lengths = [17, 1, 2, 30]
    input_ids = tokens(1, sum(lengths), device)
    want = separately(plain(name, device), input_ids, lengths)
    for way, checkpoints in ("position_ids", True), ("seq_idx", False), ("cu_seq_lens", False):
        model = patched(name, device)
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": name == "qwen3_next"})
        assert_equal_in_fp32(train(model, input_ids, **describe([lengths], way, device)), want)


@pytest.mark.gpu
@one_of_each
def test_a_packed_row_in_bf16(name):
    lengths = [130, 1, 63, 106]
    batches = batches_of(1, sum(lengths), "cuda")
    packed = partial(train, **describe([lengths], "position_ids", "cuda"))
    alone = partial(separately, lengths=lengths)
    got = pooled(packed, patched(name, "cuda").bfloat16(), batches)
    rounded = pooled(alone, plain(name, "cuda").bfloat16(), batches)
    assert_within_rounding(got, rounded, pooled(alone, plain(name, "cuda"), batches))


@one_of_each
@pytest.mark.parametrize("rows", [[[5, 7], [12], [3, 3, 6]], [[1, 2]]], ids=["three rows", "short"])
def test_packed_rows_of_other_shapes(name, rows, device):
    input_ids = tokens(len(rows), sum(rows[0]), device)
    want = separately(plain(name, device), input_ids, [n for row in rows for n in row])
    got = train(patched(name, device), input_ids, **describe(rows, "position_ids", device))
    assert_equal_in_fp32(got, want)


@one_of_each
def test_packed_rows_with_padding(name, device):
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 0, 0]], device=device)
    positions = torch.tensor([[1, 1, 0, 1, 0, 1, 2, 3], [0, 1, 2, 0, 0, 1, 0, 0]], device=device)
    input_ids = tokens(2, 8, device)
    got = train(patched(name, device), input_ids, attention_mask=mask, position_ids=positions)
    want = separately(plain(name, device), input_ids[mask.bool()], [2, 4, 3, 2])
    assert_equal_in_fp32(got, want)


def test_only_the_text_plane_of_positions_packs():
    input_ids, model = tokens(1, 12), patched("qwen3_5")
    positions = describe([[5, 7]], "position_ids", "cpu")["position_ids"]
    want = separately(plain("qwen3_5"), input_ids, [5, 7])
    assert_equal_in_fp32(train(model, input_ids, position_ids=positions.expand(4, 1, 12)), want)
    image = {"position_ids": positions.expand(3, 1, 12)}
    assert_equal_in_fp32(
        train(model, input_ids, **image), train(plain("qwen3_5"), input_ids, **image)
    )


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
def test_the_cache_gets_the_state_of_the_last_sequence(name):
    rows, model = [[5, 7], [8, 4]], patched(name).eval()
    input_ids = tokens(2, 12)

    def states(input_ids, **inputs):
        output = model(input_ids, use_cache=True, **inputs)
        cache = output.cache_params if name == "mamba2" else output.past_key_values
        return cache.layers[0].recurrent_states[0]

    got = states(input_ids, **describe(rows, "seq_idx", "cpu"))
    alone = [states(input_ids[[i], start:]) for i, (start, _) in enumerate(map(accumulate, rows))]
    torch.testing.assert_close(got, torch.cat(alone), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mamba2", "llama"])
@pytest.mark.parametrize("patch_first", [True, False], ids=["patch, LoRA", "LoRA, patch"])
def test_lora_adapters_get_their_gradients(name, patch_first):
    def adapt(model):
        torch.manual_seed(0)
        targets = ["in_proj"] if name == "mamba2" else "all-linear"
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    input_ids, lengths = tokens(1, 20), [9, 11]
    model = adapt(patched(name)) if patch_first else sennit.hf.patch(adapt(plain(name)))
    model.gradient_checkpointing_enable()
    got = train(model, input_ids, **describe([lengths], "position_ids", "cpu"))
    assert got.keys() == {"logits"} | {n for n, _ in model.named_parameters() if "lora" in n}
    assert_equal_in_fp32(got, separately(adapt(plain(name)), input_ids, lengths))


def test_the_output_projection_of_mamba_is_still_called():
    model, seen = patched("nemotron_h"), []
    model.model.layers[0].mixer.out_proj.register_forward_hook(lambda *_: seen.append(True))
    train(model, tokens(1, 8), use_cache=False)
    assert seen


def test_falcon_h1_with_its_norm():
    models = [build("falcon_h1", mamba_rms_norm=True) for _ in range(2)]
    got = train(sennit.hf.patch(models[0]), tokens(1, 20))
    assert_equal_in_fp32(got, train(models[1], tokens(1, 20)))
