"""In `batch_invariant`, `generate` has the training forward's logits on every tier."""

import copy

import pytest
import torch

import sennit
import sennit.hf
from hf.cases import build, padding, tokens
from hf.test_equal_bits import MODELS, adapted, logits, ready
from sennit.hf._cache import keyword_of, returned_cache
from sennit.hf._generate import _steps

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*slower portable route", "ignore:.*generate", "ignore:.*_pattern keys"
)

SAMPLED = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def _in_the_mode(monkeypatch):
    monkeypatch.setattr(_steps, "ROOM", 40)
    with sennit.batch_invariant():
        yield


def on_tier(model, tier, monkeypatch):
    if tier == "captured":
        monkeypatch.setattr(_steps, "fused_family", lambda _: None)
    return sennit.hf.patch(model, fast_generate=False) if tier == "plain" else model


def check_rollout(model, pads, length, steps, tier="fused", **options):
    """Every row is compared as a trainer's padded batch, and the last also by itself."""
    ids = tokens(len(pads), length, model.device)
    mask = padding([(left, 0) for left in pads], length, model.device)
    torch.manual_seed(0)
    with sennit.trace() as calls:
        out = model.generate(ids, attention_mask=mask, max_new_tokens=steps, **SAMPLED | options)
    assert [call.route for call in calls if call.op == "generate"] == [tier]
    got, text = torch.stack(out.logits, 1), out.sequences[:, :-1]
    mask = torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    assert torch.equal(got, logits(model, text, attention_mask=mask)[:, -steps:].float())
    assert torch.equal(got[-1], logits(model, text[-1:, pads[-1] :])[0, -steps:].float())
    return out, mask


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "lora"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)]
)
def test_the_fused_tier_samples_from_the_trainers_logits(name, dtype, lora, device):
    """The rows cross the edges at 64 and 128 in different steps, and one prompt ends on one."""
    steps = 8 if dtype == torch.float32 else 12 if lora else 70
    tier = "captured" if lora and name == "qwen3_next" else "fused"  # PEFT adapts its experts.
    check_rollout(ready(name, device, dtype, lora), [0, 60, 123, 65], 124, steps, tier)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("tier", ["captured", "plain"])
def test_so_do_the_other_tiers(name, tier, device, monkeypatch):
    model = on_tier(ready(name, device, lora=tier == "captured"), tier, monkeypatch)
    check_rollout(model, [0, 62, 125, 65], 126, 6, tier)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "kimi_linear", "nemotron_h", "llama"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_and_wide_adapters_change_nothing(name, dtype, device):
    """The decoder's stream has one dtype, so a model in fp32 leaves the fused tier."""
    model = ready(name, device, dtype, lora=True)
    for label, weight in model.named_parameters():
        if "lora_" in label:
            weight.data = weight.data.float() * 1.001
    with torch.autocast(device, torch.bfloat16):
        check_rollout(model, [0, 3], 63, 4, "captured" if dtype == torch.float32 else "fused")
    check_rollout(model, [0, 3], 63, 4)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
@pytest.mark.parametrize(
    "options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 30}]
)
def test_nor_does_a_static_cache_or_a_prompt_in_pieces(name, options, device):
    check_rollout(ready(name, device), [0, 40, 3], 66, 4, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
def test_the_tuned_step_does_at_every_batch_size(lora):
    sizes = {"hidden_size": 1280, "intermediate_size": 1664, "initializer_range": 0.03}
    model = sennit.hf.patch(build("qwen3_5", **sizes).bfloat16())
    model = (adapted(model, r=20) if lora else model).cuda().train()
    for rows in 1, 2, 7, 16, 33, 100, 256:
        check_rollout(model, [(5 + 13 * row) % 66 for row in range(rows)], 66, 70)


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "nemotron_h"])
def test_a_returned_cache_carries_the_open_chunk(name, device):
    model = ready(name, device).eval()
    out, mask = check_rollout(model, [0, 57], 60, 7)
    text = torch.cat([out.sequences, tokens(2, 70, device)], 1)
    mask = torch.nn.functional.pad(mask, (0, 71), value=1)
    mask[0, 70:75] = 0
    want, real = logits(model, text, attention_mask=mask)[:, 66:], mask[:, 66:].bool()
    cache = copy.deepcopy(returned_cache(out))
    cache.reorder_cache(torch.tensor([1, 0], device=device))
    got = model(text.flip(0)[:, 66:], mask.flip(0), **{keyword_of(model): cache}).logits.flip(0)
    assert torch.equal(got[real], want[real])


def test_beams_follow_their_open_chunks(device):
    model, ids = ready("qwen3_5", device), tokens(1, 61, device)
    out = model.generate(ids, num_beams=3, max_new_tokens=6, **SAMPLED | {"do_sample": False})
    got = torch.stack(out.logits)[torch.arange(6), out.beam_indices[0].cpu()]
    assert torch.equal(got, logits(model, out.sequences[:, :-1])[0, -6:].float())
