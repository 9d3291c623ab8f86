"""The fast tiers of `generate` give what transformers' loop gives on the same patched model."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import sennit.hf
from hf.cases import (
    MODELS,
    SPARSE,
    VOCABULARY,
    WITH_EXPERTS,
    assert_same_logits,
    build,
    letter_tokenizer,
    on_cache,
    one_of_each,
    padding,
    plain,
    sparse,
    tokens,
    with_vision,
)
from sennit._cli.bench.reference import relative_error
from sennit.hf import _generate
from sennit.hf._cache import keyword_of, returned_cache
from sennit.hf._fused import FUSED
from sennit.hf._generate import _captured, _fused, _steps
from support.checks import assert_within

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

STATES = "keys", "values", "conv_states", "recurrent_states"
STATES += "cumulative_length", "cumulative_length_linear"

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}

each_tier = pytest.mark.parametrize("tier", ["fused", "captured"])


@pytest.fixture(autouse=True)
def _fast_on_the_cpu_too(monkeypatch):
    """There a graph's replay is a call. Little room makes the keys grow in short texts."""
    monkeypatch.setattr(_generate, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(_steps, "ROOM", 4)


def on_tier(name, tier, device="cpu"):
    model = plain(name) if isinstance(name, str) else name
    return sennit.hf.patch(model, fuse=tier == "fused").to(device).eval()


def run(model, tier, *inputs, **options):
    options = {"max_new_tokens": 8, "do_sample": False, "disable_compile": True} | options
    with sennit.trace() as calls:
        output = model.generate(*inputs, **options)
    found = [call for call in calls if call.op == "generate"]
    assert [call.route for call in found] == [tier], found
    return output


def loop(model, *inputs, **options):
    """transformers' own."""
    options = {"max_new_tokens": 8, "do_sample": False, "disable_compile": True} | options
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return type(model).generate(model, *inputs, **options)


def contents(cache):
    found = {}
    for index, layer in enumerate(cache.layers):
        for name in STATES:
            x = getattr(layer, name, None)
            if (x := x[0] if isinstance(x, dict) else x) is not None:
                found[f"{index}.{name}"] = torch.as_tensor(x).float()
    return found


def assert_same_output(got, want):
    __tracebackhide__ = True
    assert type(got) is type(want)
    assert list(got) == list(want)
    assert torch.equal(got.sequences, want.sequences)
    assert_same_logits(torch.stack(got.logits), torch.stack(want.logits))
    assert type(returned_cache(got)) is type(returned_cache(want))
    torch.testing.assert_close(
        contents(returned_cache(got)), contents(returned_cache(want)), atol=2e-3, rtol=1e-3
    )


def assert_like_the_loop(model, tier, *inputs, **options):
    """With a cache that is returned and with one that is not."""
    __tracebackhide__ = True
    whole = options | {"output_logits": True, "return_dict_in_generate": True}
    got, want = run(model, tier, *inputs, **whole), loop(model, *inputs, **whole)
    assert_same_output(got, want)
    assert torch.equal(run(model, tier, *inputs, **options), want.sequences)
    return got


def prompts(device="cpu"):
    mask = padding([(0, 0), (7, 0), (2, 0)], 9, device)
    return {"input_ids": tokens(3, 9, device), "attention_mask": mask}


@pytest.mark.parametrize("name", FUSED)
def test_each_fused_family(name, device):
    assert_like_the_loop(on_tier(name, "fused", device), "fused", **prompts(device))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_moe", {}),
        ("qwen3_next", {}),
        ("kimi_linear", {"q_lora_rank": 32}),
        ("nemotron_h", {}),
        ("nemotron_h", {"moe_latent_size": 32, "use_bias": True}),
        ("llama", {"rope_parameters": YARN, "mlp_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_experts_and_other_options_of_the_fused_families(name, changes, device):
    model = on_tier((sparse if name in WITH_EXPERTS else build)(name, **changes), "fused", device)
    assert_like_the_loop(model, "fused", **prompts(device))


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "gelu"},
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ],
)
def test_what_the_decoder_lacks_is_captured(changes, device):
    model = on_tier(build("qwen3", **changes), "fused", device)
    assert_like_the_loop(model, "captured", **prompts(device))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in SPARSE])
def test_each_family_is_captured(name, device):
    model = on_tier(name, "captured", device)
    if getattr(model.config, "_experts_implementation", None) == "grouped_mm":
        model.set_experts_implementation("batched_mm")  # In fp32 the grouped product waits.
    assert_like_the_loop(model, "captured", **prompts(device))


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", WITH_EXPERTS)
@pytest.mark.parametrize("rows", [1, 19, 70])
def test_the_fused_step_stays_inside_its_buffers(name, rows):
    model = on_tier(sparse(name).bfloat16(), "fused", "cuda")
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    assert run(model, "fused", tokens(rows, 3, "cuda"), **options).logits[1].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSED)
@each_tier
def test_bf16_is_within_rounding(name, tier):
    inputs = prompts("cuda")
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 12}
    model = on_tier(plain(name).bfloat16(), tier, "cuda")
    got = run(model, tier, **inputs, **options)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
    fed = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        exact, rounded = (
            plain(name, "cuda").to(dtype).eval()(got.sequences[:, :-1], **fed).logits[:, 8:]
            for dtype in (torch.float32, torch.bfloat16)
        )
    limit = {"logits": 2 * relative_error(rounded, exact)}
    assert_within({"logits": torch.stack(got.logits, 1)}, {"logits": exact}, limit)


@each_tier
@pytest.mark.parametrize("last", [1, 3, 4, 6])
def test_rows_end_early_and_no_step_past_the_end_is_kept(tier, last, device):
    model, inputs = on_tier("qwen3_5", tier, device), prompts(device)
    text = loop(model, **inputs)[:, 9:]
    ends = [text[0, 1].item(), text[1, last].item(), text[2, 0].item()]
    got = assert_like_the_loop(model, tier, **inputs, eos_token_id=ends)
    assert got.sequences.shape[1] <= 10 + last
    assert got.sequences[2, -1] == 0


@each_tier
@one_of_each
def test_a_cache_is_continued_across_a_gap(name, tier, device):
    model, inputs = on_tier(name, tier, device), prompts(device)
    more = padding([(2, 0), (0, 0), (1, 0)], 3, device)

    def converse(generate):
        cache = {keyword_of(model): transformers.DynamicCache(config=model.config)}
        text = torch.cat([generate(**inputs, **cache), tokens(3, 3, device)], 1)
        mask = torch.cat([inputs["attention_mask"], torch.ones_like(text[:, :8]), more], 1)
        options = {"output_logits": True, "return_dict_in_generate": True}
        return generate(text, attention_mask=mask, **cache, **options)

    got = converse(lambda *args, **options: run(model, tier, *args, **options))
    assert_same_output(got, converse(lambda *args, **options: loop(model, *args, **options)))


@each_tier
def test_a_returned_cache_owns_its_memory_and_serves_a_plain_model(tier):
    model = on_tier("qwen3_5", tier)
    output = run(model, tier, tokens(2, 5), return_dict_in_generate=True)
    cache, text = returned_cache(output), output.sequences
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in contents(cache).values())
    with torch.no_grad():
        other = plain("qwen3_5").eval()
        assert_same_logits(on_cache(other, cache, text[:, -1:])[0], other(text).logits[:, -1:])


@each_tier
@pytest.mark.parametrize("name", ["qwen3_5", "llama"])
def test_a_static_cache(name, tier, device):
    model = on_tier(name, tier, device)
    assert_like_the_loop(model, tier, **prompts(device), cache_implementation="static")
    short = {keyword_of(model): transformers.StaticCache(model.config, max_cache_len=11)}
    with pytest.raises(ValueError, match="static cache is full at 11 tokens"):
        model.generate(**prompts(device), **short, max_new_tokens=8)


@each_tier
def test_images_shift_the_positions(tier, device):
    model, image = with_vision()
    model, input_ids = on_tier(model, tier, device), tokens(1, 9, device)
    input_ids[:, 2:6] = 2
    inputs = {name: x.to(device) for name, x in image.items()}
    inputs |= {"mm_token_type_ids": (input_ids == 2).int(), "suppress_tokens": [2]}
    assert_like_the_loop(model, tier, input_ids, **inputs)


@each_tier
def test_embeddings_and_a_prompt_in_pieces(tier):
    model = on_tier("qwen3_5", tier)
    assert_like_the_loop(model, tier, inputs_embeds=torch.randn(2, 5, 64))
    assert_like_the_loop(model, tier, tokens(2, 9), prefill_chunk_size=4)


class Recorder:
    """A streamer, a processor and a criterion that write down what they are given."""

    def __init__(self):
        self.seen = []

    def put(self, ids):
        self.seen.append(("put", ids.dtype, ids.tolist()))

    def end(self):
        self.seen.append("end")

    def process(self, input_ids, scores):
        self.seen.append(("process", scores.dtype, input_ids.tolist()))
        return scores.roll(1, -1)

    def stop(self, input_ids, scores):
        self.seen.append(("stop", input_ids.tolist()))
        return input_ids.shape[1] >= torch.tensor([11, 15, 13], device=input_ids.device)


@each_tier
def test_a_users_processor_criterion_and_streamer_see_the_same_calls(tier, device):
    model, got, want = on_tier("qwen3_5", tier, device), Recorder(), Recorder()

    def options(recorder):
        mine = {"logits_processor": [recorder.process], "stopping_criteria": [recorder.stop]}
        whole = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": 2}
        return prompts(device) | mine | whole | {"streamer": recorder}

    assert_same_output(run(model, tier, **options(got)), loop(model, **options(want)))
    assert got.seen == want.seen
    assert len(got.seen) == 20


@each_tier
def test_a_streamer_that_raises_leaves_the_callers_cache_at_its_text(tier, device):
    class Impatient(Recorder):
        def put(self, ids):
            super().put(ids)
            if len(self.seen) == 4:
                raise KeyboardInterrupt

    def interrupted(generate):
        cache = transformers.DynamicCache(config=model.config)
        with pytest.raises(KeyboardInterrupt):
            generate(model, **prompts(device), **{keyword_of(model): cache}, streamer=Impatient())
        return contents(cache)

    model = on_tier("qwen3_5", tier, device)
    got = interrupted(lambda model, **options: model.generate(**options, max_new_tokens=8))
    torch.testing.assert_close(got, interrupted(loop), atol=2e-3, rtol=1e-3)


def test_processors_may_force_a_token_or_leave_a_finished_row_none(device):
    def constrain(input_ids, scores):
        scores = scores.clone()
        scores[0, 2] = torch.inf
        return scores.masked_fill(
            torch.isin(input_ids[:, -1:], input_ids.new_tensor([0, 2])), -torch.inf
        )

    def counts(input_ids, scores):
        return input_ids.new_full((3,), int(input_ids.shape[1] > 13))

    options = {"logits_processor": [constrain], "stopping_criteria": [counts], "eos_token_id": 2}
    got = assert_like_the_loop(
        on_tier("llama", "fused", device), "fused", **prompts(device), **options
    )
    assert got.sequences[0, 9:].tolist() == [2, 0, 0, 0, 0]


@pytest.mark.parametrize("window", [4, 11])
def test_a_window_that_only_the_cache_knows(window, device):
    model = on_tier(build("llama", sliding_window=window), "fused", device)
    assert_like_the_loop(model, "captured", **prompts(device))


def test_layers_that_were_not_renumbered_are_an_error_where_the_mask_would_be_wrong():
    model = sennit.hf.patch(build("llama", num_hidden_layers=3), fast_generate=False)
    del model.model.layers[0]
    with pytest.raises(ValueError, match="renumber each layer_idx"):
        model.generate(**prompts(), max_new_tokens=3)


@pytest.mark.parametrize("patch_first", [True, False])
def test_grpo_rolls_out_on_the_fused_tier(patch_first, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model = sennit.hf.patch(plain("qwen3_5")) if patch_first else plain("qwen3_5")
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [float(n) for n in range(len(completions))],
        trl.GRPOConfig(tmp_path, **sizes, max_steps=1, use_cpu=True, bf16=True, report_to="none"),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["A sennit is", "Pull it"]}),
        processing_class=letter_tokenizer(),
    )
    if not patch_first:
        sennit.hf.patch(model)
    with sennit.trace() as calls:
        trainer.train()
    assert [(call.route, call.reason) for call in calls if call.op == "generate"] == [("fused", "")]


def test_stop_strings():
    model, tokenizer = on_tier("llama", "fused"), letter_tokenizer()
    text = loop(model, tokens(1, 5), suppress_tokens=list(range(97)))
    options = {"stop_strings": tokenizer.decode(text[0, 7:9]), "tokenizer": tokenizer}
    got = assert_like_the_loop(
        model, "fused", tokens(1, 5), suppress_tokens=list(range(97)), **options
    )
    assert got.sequences.shape[1] <= 9
    options |= {"max_new_tokens": 8, "suppress_tokens": list(range(97))}
    config = transformers.GenerationConfig(**{n: x for n, x in options.items() if n != "tokenizer"})
    assert torch.equal(model.generate(tokens(1, 5), config, tokenizer=tokenizer), got.sequences)
    assert config.stop_strings is not None


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"min_new_tokens": 5, "eos_token_id": list(range(3, 100))},
        {"min_length": 12, "eos_token_id": list(range(3, 100)), "repetition_penalty": 2.0},
        {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0, "num_return_sequences": 2},
        {"do_sample": True, "top_p": 1e-6, "temperature": 0.5},
        {"do_sample": True, "min_p": 1.0, "renormalize_logits": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_transformers_processors(options, device):
    model, inputs = on_tier("llama", "fused", device), prompts(device)
    assert_like_the_loop(model, "fused", **inputs, **options)
    options = options | {"output_scores": True, "return_dict_in_generate": True}
    got, want = run(model, "fused", **inputs, **options), loop(model, **inputs, **options)
    torch.testing.assert_close(got.scores, want.scores, atol=1e-3, rtol=1e-3)


def test_draws_have_the_plain_distribution_and_a_seed_repeats(device):
    model, rows = on_tier("llama", "fused", device), 2000
    options = {"do_sample": True, "temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.05}
    options |= {"max_new_tokens": 2, "repetition_penalty": 1.3}

    def draw(seed):
        torch.manual_seed(seed)
        return run(model, "fused", tokens(1, 2, device), num_return_sequences=rows, **options)

    text = draw(0)
    assert torch.equal(draw(0), text)
    assert not torch.equal(draw(1), text)
    options |= {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    for place in 2, 3:
        chances = loop(model, text[:, :place], **options).scores[0].softmax(-1)
        assert chances.gather(1, text[:, place, None]).min() > 0
        counts, expected = text[:, place].bincount(minlength=VOCABULARY), chances.sum(0)
        assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@each_tier
def test_weights_are_live(tier, device):
    model, input_ids = on_tier("qwen3_5", tier, device), tokens(2, 5, device)
    texts = [assert_like_the_loop(model, tier, input_ids).sequences]
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    texts.append(assert_like_the_loop(model, tier, input_ids).sequences)
    down = model.model.layers[0].mlp.down_proj
    replaced, down.weight = weakref.ref(down.weight), torch.nn.Parameter(3 * down.weight.flip(0))
    assert replaced() is None
    texts.append(assert_like_the_loop(model, tier, input_ids).sequences)
    assert len({str(text.tolist()) for text in texts}) == 3


def test_a_weight_that_is_a_buffer_is_captured():
    model = on_tier("llama", "fused")
    up = model.model.layers[0].mlp.up_proj
    weight = up._parameters.pop("weight").data
    up.register_buffer("weight", weight)
    assert_like_the_loop(model, "captured", **prompts())


def test_weights_that_are_odd_views(device):
    model = on_tier("qwen3_5", "fused", device)
    up, down = model.model.layers[0].mlp.up_proj.weight, model.model.layers[0].mlp.down_proj.weight
    up.data = up.data.T.contiguous().T
    down.data = torch.cat([down.new_zeros(1), down.data.flatten()])[1:].view_as(down)
    assert_like_the_loop(model, "fused", **prompts(device))


@each_tier
@one_of_each
def test_lora_is_followed(name, tier, device):
    peft = pytest.importorskip("peft")
    model = on_tier(name, tier, device)
    linears = (n for n, x in model.model.named_modules() if isinstance(x, torch.nn.Linear))
    targets = [n for n in linears if "mixer.out_proj" not in n]  # PEFT refuses that one.
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    model, inputs = peft.get_peft_model(model, config).eval(), prompts(device)
    model.add_adapter("other", copy.deepcopy(config))
    adapted = assert_like_the_loop(model.eval(), tier, **inputs).sequences
    with model.disable_adapter():
        assert not torch.equal(assert_like_the_loop(model, tier, **inputs).sequences, adapted)
    model.merge_adapter()
    assert torch.equal(assert_like_the_loop(model, tier, **inputs).sequences, adapted)
    model.unmerge_adapter()
    model.set_adapter("other")
    assert not torch.equal(assert_like_the_loop(model, tier, **inputs).sequences, adapted)


def test_dora_is_captured(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, use_dora=True)
    model = peft.get_peft_model(on_tier("llama", "fused", device), config).eval()
    assert_like_the_loop(model, "captured", **prompts(device))


@each_tier
@one_of_each
def test_fp32_weights_under_autocast_in_training_mode(name, tier, device):
    model, input_ids = on_tier(name, tier, device).train(), tokens(2, 9, device)
    model.enable_input_require_grads()
    with torch.autocast(device, torch.bfloat16):
        got = run(model, tier, input_ids, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        exact = model(got.sequences[:, :-1]).logits[:, 8:]
        with torch.autocast(device, torch.bfloat16):
            rounded = plain(name, device)(got.sequences[:, :-1]).logits[:, 8:]
    limit = {"logits": 2 * relative_error(rounded, exact)}
    assert_within({"logits": torch.stack(got.logits, 1)}, {"logits": exact}, limit)


def hooked(model):
    model.model.layers[0].register_forward_hook(lambda module, args, out: 2 * out)


def subclassed(model):
    mlp = model.model.layers[0].mlp
    mlp.__class__ = type("Mine", (type(mlp),), {})


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (None, {"num_beams": 2}, "beam_search"),
        (None, {"use_cache": False}, "use_cache"),
        (None, {"output_hidden_states": True}, "output_hidden_states"),
        (None, {"guidance_scale": 2.0}, "guidance"),
        (None, {"prompt_lookup_num_tokens": 2}, "assisted"),
        (hooked, {}, "forward hook"),
        (subclassed, {}, "Mine"),
        (lambda model: model.add_module("drop", torch.nn.Dropout()), {}, "Dropout is active"),
        (lambda model: sennit.hf.patch(model, fast_generate=False), {}, "fast_generate"),
    ],
)
def test_what_takes_the_plain_loop_says_why(change, options, reason):
    model = on_tier("llama", "fused")
    if change is not None:
        change(model)
    with sennit.trace() as calls:
        got = model.generate(tokens(1, 5), max_new_tokens=8, **options)
    (call,) = (call for call in calls if call.op == "generate")
    assert call.route == "plain"
    assert reason in call.reason
    assert torch.equal(got, loop(model, tokens(1, 5), **options))


@each_tier
@pytest.mark.parametrize("failures", [1, 3])
def test_a_failed_capture_is_retried_or_falls_back(tier, failures, device, monkeypatch):
    model, left, record = on_tier("qwen3_5", tier, device), [failures], _fused.Graph

    def flaky(*args, **kwargs):
        if left[0]:
            left[0] -= 1
            raise _steps.CaptureError("disturbed")
        return record(*args, **kwargs)

    monkeypatch.setattr(_fused, "Graph", flaky)
    monkeypatch.setattr(_captured, "Graph", flaky)
    options = prompts(device) | {"output_logits": True, "return_dict_in_generate": True}
    got = run(model, "plain" if (tier, failures) == ("captured", 3) else tier, **options)
    assert left == [0]
    assert_same_output(got, loop(model, **options))


@pytest.mark.gpu
@each_tier
def test_another_thread_synchronises_the_device_during_a_capture(tier, monkeypatch):
    model, record, disturbed = on_tier("qwen3_5", tier, "cuda"), _fused.Graph, []

    def graph(like, step, allocates):
        def disturbed_once():
            if not disturbed:
                with ThreadPoolExecutor(1) as pool:
                    disturbed.append(pool.submit(torch.cuda.synchronize).exception())
            step()

        return record(like, disturbed_once, allocates)

    monkeypatch.setattr(_fused, "Graph", graph)
    monkeypatch.setattr(_captured, "Graph", graph)
    assert_like_the_loop(model, tier, **prompts("cuda"))
    assert disturbed


@pytest.mark.gpu
def test_a_step_that_waits_for_the_host_falls_back():
    model = on_tier("qwen3_5_moe", "captured", "cuda")
    model.set_experts_implementation("eager")
    assert_like_the_loop(model, "plain", **prompts("cuda"))
    assert torch.rand(4, device="cuda").sum() > 0


@pytest.mark.parametrize("name", ["qwen3_5", "llama"])
@pytest.mark.parametrize("beams", [1, 2])
def test_prompts_padded_on_the_right_continue_their_own_text(name, beams):
    model, input_ids = on_tier(name, "fused"), tokens(2, 6)
    options = {"max_new_tokens": 4, "num_beams": beams, "return_dict_in_generate": True}
    mask = padding([(0, 0), (0, 3)], 6)
    got = model.generate(input_ids, attention_mask=mask, **options)
    assert torch.equal(got.sequences[:, :6], input_ids)
    assert torch.equal(
        model.generate(input_ids * mask, **options).sequences[:, 6:], got.sequences[:, 6:]
    )
    want = plain(name).eval().generate(input_ids[1:, :3], **options)
    assert torch.equal(got.sequences[1, 6:], want.sequences[0, 3:])
    assert returned_cache(got) is None
    cache = {keyword_of(model): transformers.DynamicCache(config=model.config)}
    with pytest.raises(ValueError, match="pad on the left"):
        model.generate(input_ids, attention_mask=mask, **cache)


@each_tier
def test_nan_logits_are_an_error(tier, device):
    model = on_tier("llama", tier, device)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        model.generate(tokens(1, 5, device), max_new_tokens=4)


def test_copies_generate_on_their_own_weights_and_unpatch_takes_it_back():
    model = on_tier(build("llama"), "fused")
    want = run(model, "fused", tokens(1, 5))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.lm_head.weight.data.neg_()
    for each in copies:
        assert torch.equal(run(each, "fused", tokens(1, 5)), want)
    assert "generate" not in vars(sennit.hf.unpatch(model))


@each_tier
def test_four_threads_generate_at_once(tier, device):
    model = on_tier("qwen3_5", tier, device)
    inputs = [tokens(1 + n % 3, 4 + n, device) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: model.generate(x, max_new_tokens=8), inputs))
    assert all(torch.equal(text, loop(model, x)) for text, x in zip(got, inputs, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("tier", "calls"), [("fused", 200), ("captured", 200)])
def test_memory_does_not_grow(tier, calls, monkeypatch):
    monkeypatch.setattr(_steps, "ROOM", 512)
    model, marks = on_tier(plain("qwen3_5").bfloat16(), tier, "cuda"), []
    gc.disable()
    try:
        for n in range(calls + 40):
            run(model, tier, tokens(1 + n % 5, 3 + 7 * (n % 8), "cuda"), max_new_tokens=4)
            marks.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    finally:
        gc.enable()
    assert marks[-1] == marks[39]
