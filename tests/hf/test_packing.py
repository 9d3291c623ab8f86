"""Each sequence of a packed or padded row gets what it would get alone."""

import copy

import peft
import pytest
import torch
import transformers

import sennit.hf
from hf.cases import (
    MODELS,
    ONE_OF_EACH,
    PACKING,
    SPARSE,
    alone,
    assert_equal_in_fp32,
    assert_same_logits,
    build,
    describe,
    on_cache,
    one_of_each,
    outsider,
    patched,
    plain,
    separately,
    tokens,
    train,
    with_vision,
)

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

LENGTHS = [7, 1, 1, 11]
RESTARTS = describe([LENGTHS], "position_ids")["position_ids"]
IDS = tokens(1, 20)
WAYS = "position_ids", "seq_idx", "cu_seq_lens", "attention_mask"


@pytest.mark.parametrize("name", PACKING)
def test_a_packed_row_equals_separate_runs(name, device):
    lengths = [17, 1, 2, 30]
    input_ids = tokens(1, sum(lengths), device)
    want = separately(plain(name, device), input_ids, lengths)
    for way in WAYS:
        model = patched(name, device)
        if way == "position_ids":
            model.gradient_checkpointing_enable({"use_reentrant": name == "qwen3_next"})
        assert_equal_in_fp32(train(model, input_ids, **describe([lengths], way, device)), want)


@one_of_each
@pytest.mark.parametrize("rows", [[[5, 7], [12], [3, 3, 6]], [[1, 2]]], ids=["three rows", "short"])
def test_packed_rows_of_other_shapes(name, rows, device):
    input_ids = tokens(len(rows), sum(rows[0]), device)
    want = separately(plain(name, device), input_ids, [n for row in rows for n in row])
    got = train(patched(name, device), input_ids, **describe(rows, "position_ids", device))
    assert_equal_in_fp32(got, want)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "lfm2", "mistral", "gpt2"])
@pytest.mark.parametrize("way", ["position_ids", "attention_mask"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_rows_with_padding_anywhere(name, way, use_cache, device):
    numbers = torch.tensor([[0, 0, 1, 1, 2, 0, 2, 2], [1, 1, 1, 0, 2, 2, 0, 0]], device=device)
    positions = torch.tensor([[1, 1, 0, 1, 0, 1, 1, 2], [0, 1, 2, 0, 0, 1, 0, 0]], device=device)
    inputs = {"attention_mask": numbers, "use_cache": use_cache}
    if way == "position_ids":
        inputs |= {"attention_mask": numbers > 0, "position_ids": positions}
    input_ids = tokens(2, 8, device)
    want = separately(plain(name, device), input_ids[numbers > 0], [2, 3, 3, 2])
    assert_equal_in_fp32(train(patched(name, device), input_ids, **inputs), want)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in (*ONE_OF_EACH, "olmo_hybrid", "mistral")),
        ("bamba", {"mamba_proj_bias": True}),
        ("lfm2", {"conv_bias": True}),
    ],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_pads_leave_no_trace_in_a_cache(name, changes, gradients, device):
    """Turns of a conversation, padded on either side. A row may even sit a step out."""
    turns = [[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]], [[1], [0]], [[0, 1, 1], [1, 0, 0]], [[1], [1]]
    mask = torch.cat([torch.tensor(turn) for turn in turns], 1).to(device)
    before = build(name, **changes).eval()
    model = sennit.hf.patch(copy.deepcopy(before)).to(device)
    input_ids, positions = tokens(2, 10, device), (mask.cumsum(1) - 1).clamp(min=0)
    cache, logits = transformers.DynamicCache() if name == "mistral" else None, []
    with torch.set_grad_enabled(gradients):
        for turn in slice(0, 5), slice(5, 6), slice(6, 9), slice(9, 10):
            inputs = {"attention_mask": mask[:, : turn.stop], "position_ids": positions[:, turn]}
            step, cache = on_cache(model, cache, input_ids[:, turn], **inputs)
            logits.append(step)
    want = alone(before.to(device), input_ids[mask > 0], mask.sum(1).tolist())
    assert_same_logits(torch.cat(logits, 1)[mask > 0], want)


def test_pads_that_push_keys_out_of_a_sliding_cache_are_refused():
    model, mask = patched("mistral"), (torch.arange(13) != 9)[None]
    _, cache = on_cache(model, None, tokens(1, 12), attention_mask=mask[:, :12])
    with pytest.raises(NotImplementedError, match="out of the cache"):
        on_cache(model, cache, tokens(1, 1), attention_mask=mask)


ARANGE = torch.arange(20)[None]
UNPACKED = {
    "skip": ARANGE + 50 * (ARANGE >= 12),
    "spread": 3 * ARANGE,
    "repeat": ARANGE // 2,
    "fractions": ARANGE / 4,
}


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize("kind", UNPACKED)
@pytest.mark.parametrize("given", ["attention_mask", "use_cache"])
def test_positions_that_skip_or_stretch_are_one_sequence(name, kind, given):
    inputs = {"position_ids": UNPACKED[kind], "use_cache": given == "use_cache"}
    inputs |= {"attention_mask": torch.ones_like(IDS)} if given == "attention_mask" else {}
    assert_same_logits(patched(name)(IDS, **inputs).logits, plain(name)(IDS, **inputs).logits)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_without_a_mask_or_a_cache_a_skip_splits_the_row_as_in_transformers(name):
    got = patched(name)(IDS, position_ids=UNPACKED["skip"], use_cache=False).logits
    assert_same_logits(got, alone(plain(name), IDS, [12, 8]))


@pytest.mark.parametrize("planes", [3, 4])
def test_planes_of_positions_that_restart_together(planes):
    got = patched("qwen3_5")(IDS, position_ids=RESTARTS.expand(planes, 1, -1)).logits
    assert_same_logits(got, alone(plain("qwen3_5"), IDS, LENGTHS))


@pytest.mark.parametrize("way", [*WAYS, "three planes"])
def test_a_packed_row_with_images(way):
    (model, image), input_ids = with_vision(), torch.tensor([[5, 2, 2, 2, 2, 6, 7]])
    kinds = (input_ids == 2).int()
    want = model(input_ids, mm_token_type_ids=kinds, **image).logits.repeat(1, 2, 1)
    inputs = {name: torch.cat([x, x]) for name, x in image.items()}
    inputs |= {"input_ids": input_ids.repeat(1, 2), "mm_token_type_ids": kinds.repeat(1, 2)}
    if way == "three planes":
        planes, _ = model.model.get_rope_index(input_ids, kinds, image["image_grid_thw"])
        inputs["position_ids"] = planes.repeat(1, 1, 2)
    else:
        inputs |= describe([[7, 7]], way)
    sennit.hf.patch(model)
    if way == "position_ids":
        with pytest.raises(NotImplementedError, match="position_ids has one plane"):
            model(**inputs)
    else:
        assert_same_logits(model(**inputs).logits, want)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
def test_no_sequence_predicts_the_next_ones_first_token(name, way):
    got = patched(name)(IDS, labels=IDS, **describe([[9, 11]], way)).loss
    losses = [plain(name)(x, labels=x).loss * (x.shape[1] - 1) for x in IDS.split([9, 11], 1)]
    torch.testing.assert_close(got, sum(losses) / 18)


def test_the_routers_loss_does_not_weigh_tokens_by_their_masks_number():
    model = patched("qwen3_5_moe")
    numbered = describe([LENGTHS], "attention_mask")
    ones = {"attention_mask": torch.ones_like(IDS), "position_ids": RESTARTS}
    got, want = (model(IDS, output_router_logits=True, **x).aux_loss for x in (numbered, ones))
    torch.testing.assert_close(got, want)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("patch_first", [True, False], ids=["patch, PEFT", "PEFT, patch"])
@pytest.mark.parametrize(
    ("name", "method"), [("qwen3_5", peft.PromptTuningConfig), ("llama", peft.PrefixTuningConfig)]
)
def test_each_sequence_gets_pefts_virtual_tokens(name, method, patch_first, way):
    def adapt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, method(task_type="CAUSAL_LM", num_virtual_tokens=3))

    model = adapt(patched(name)) if patch_first else sennit.hf.patch(adapt(plain(name)))
    before, pieces = adapt(plain(name)), IDS.split([9, 11], 1)
    each = [before(input_ids=x, attention_mask=torch.ones_like(x), labels=x) for x in pieces]
    got = model(input_ids=IDS, labels=IDS, **describe([[9, 11]], way))
    assert_same_logits(got.logits, torch.cat([each[0].logits, each[1].logits[:, -11:]], 1))
    losses = sorted(output.loss for output in each)
    assert losses[0] < got.loss < losses[1]
    assert "forward" not in vars(sennit.hf.unpatch(model))


def test_offsets_may_be_a_list_and_may_leave_out_padding():
    mask = (ARANGE < 17).long()
    got = patched("qwen3_5")(IDS, attention_mask=mask, cu_seq_lens_q=[0, 7, 7, 17]).logits
    assert_same_logits(got[:, :17], alone(plain("qwen3_5"), IDS[:, :17], [7, 10]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"seq_idx": torch.zeros(1, 9)}, r"seq_idx has shape \[1, 9\]"),
        ({"cu_seq_lens_q": [3, 7, 10]}, "must start at 0"),
        ({"cu_seq_lens_q": [0, 7, 17]}, "does not fit the tokens"),
        ({"cu_seq_lens_q": [0, 21]}, "does not fit the tokens"),
        ({"cu_seq_lens_q": [0, 5, 3, 20]}, "never decrease"),
        ({"cu_seq_lens_q": [[0, 20]]}, "one row of two or more integers"),
        ({"cu_seq_lens_q": [0, 20], **describe([LENGTHS], "seq_idx")}, "disagree"),
    ],
)
@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_marks_that_do_not_fit_the_tokens(name, inputs, message):
    with pytest.raises(ValueError, match=message):
        patched(name)(IDS, **inputs)


@one_of_each
def test_a_packed_row_neither_joins_a_cache_nor_starts_one(name):
    model = patched(name)
    _, cache = on_cache(model, None, tokens(1, 4))
    with pytest.raises(NotImplementedError, match="cache is not empty"):
        on_cache(model, cache, IDS, position_ids=RESTARTS)
    assert cache.get_seq_length() == 4
    _, cache = on_cache(model, None, IDS, position_ids=RESTARTS)
    with pytest.raises(NotImplementedError, match="filled by a packed row"):
        on_cache(model, cache, tokens(1, 1))


def test_a_cache_that_was_reset_forgets_its_packed_row():
    model = patched("qwen3_5").eval().requires_grad_(False)
    cache = transformers.StaticCache(model.config, max_cache_len=32)
    got, _ = on_cache(model, cache, IDS, position_ids=RESTARTS)
    assert_same_logits(got, alone(plain("qwen3_5"), IDS, LENGTHS))
    cache.reset()
    got = torch.cat([on_cache(model, cache, x)[0] for x in IDS.split(19, 1)], 1)
    assert_same_logits(got, plain("qwen3_5")(IDS).logits)


@pytest.mark.parametrize("name", [name for name in SPARSE if name in MODELS])
def test_sparse_attention_refuses_packed_rows(name):
    with pytest.raises(NotImplementedError, match="sparse attention is not sennit's"):
        patched(name)(IDS, position_ids=RESTARTS)


def test_n_grams_refuse_padding_inside_a_sequence():
    with pytest.raises(NotImplementedError, match=r"inside a sequence, which .*ple\.conv1d"):
        patched("qwen4_exp")(IDS, attention_mask=(ARANGE != 5).long())


@pytest.mark.parametrize("kind", ["stablelm", "nemotron"])
def test_a_model_that_drops_keywords_takes_packed_rows(kind):
    got = sennit.hf.patch(outsider(kind))(IDS, **describe([LENGTHS], "seq_idx")).logits
    assert_same_logits(got, alone(outsider(kind), IDS, LENGTHS))


class Convolution(torch.nn.Conv1d):
    def __init__(self):
        super().__init__(64, 64, 4, padding=3, groups=64)

    def forward(self, x):
        return x + super().forward(x.mT)[..., : x.shape[1]].mT


class TokenShift(torch.nn.Module):
    def forward(self, x):
        return x + torch.nn.functional.pad(x, (0, 0, 1, -1))


class Harmless(torch.nn.Module):
    def forward(self, x):
        return x.tanh()


@pytest.mark.parametrize(
    ("kind", "patch_first"), [(Convolution, True), (Convolution, False), (TokenShift, False)]
)
def test_a_mixer_of_the_models_own_refuses_only_packed_rows(kind, patch_first):
    def extend(model):
        torch.manual_seed(0)
        model.model.layers[0].mlp = torch.nn.Sequential(kind(), model.model.layers[0].mlp)
        return model

    model = extend(patched("llama")) if patch_first else sennit.hf.patch(extend(plain("llama")))
    assert_same_logits(model(IDS).logits, extend(plain("llama"))(IDS).logits)
    with pytest.raises(NotImplementedError, match=kind.__name__):
        model(IDS, position_ids=RESTARTS)


def test_a_module_of_the_models_own_that_mixes_nothing_takes_packed_rows():
    model = plain("llama")
    model.model.layers[0].mlp.act_fn = Harmless()
    want = alone(model, IDS, LENGTHS)
    assert_same_logits(sennit.hf.patch(model)(IDS, position_ids=RESTARTS).logits, want)


def test_a_mixer_that_was_replaced_after_the_patch_refuses_packed_rows():
    model = patched("qwen3_5")
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **_: hidden_states.cumsum(1)
    with pytest.raises(NotImplementedError, match="replaced after the patch"):
        model(IDS, position_ids=RESTARTS)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "bamba", "lfm2"])
def test_our_attention_by_name_is_never_half_a_patch(name, tmp_path):
    patched(name).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="sennit"
    )
    assert_same_logits(model(IDS).logits, plain(name)(IDS).logits)
    if name == "llama":
        got = model(IDS, position_ids=RESTARTS).logits
        assert_same_logits(got, alone(plain(name), IDS, LENGTHS))
    else:
        with pytest.raises(NotImplementedError, match=r"call sennit\.hf\.patch"):
            model(IDS, position_ids=RESTARTS)
