"""Stopping, caches, padding, processors and streamers act as in transformers."""

import pytest
import torch
import transformers

from hf.cases import (
    VOCABULARY,
    assert_same_logits,
    letter_tokenizer,
    on_cache,
    one_of_each,
    padding,
    plain,
    tokens,
)
from hf.generate.checks import (
    assert_like_the_loop,
    assert_same_output,
    contents,
    each_tier,
    loop,
    on_tier,
    prompts,
    run,
)
from sennit.hf._cache import keyword_of, returned_cache

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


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
