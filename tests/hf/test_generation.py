"""A patched model generates what the plain one does."""

import inspect
from collections import Counter

import pytest
import torch
import transformers

import sennit.hf
from hf.cases import (
    HYBRIDS,
    MODELS,
    SPARSE,
    VOCABULARY,
    WITHOUT_OUR_ATTENTION,
    assert_equal_in_fp32,
    assert_same_logits,
    every_model,
    on_cache,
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
from sennit.hf._families import FAMILIES
from support.checks import assert_within

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

STATIC = [name for name in MODELS if name not in ("falcon_h1", "zamba2", "mamba2", *SPARSE)]


def generate(model, input_ids, **options):
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True} | options
    output = model.eval().generate(
        input_ids, output_logits=True, return_dict_in_generate=True, **options
    )
    return output.sequences, {"logits": torch.stack(output.logits, 1)}


def assert_generates_the_same(name, device, input_ids, **options):
    """Returns the operations that ran."""
    __tracebackhide__ = True
    model = patched(name, device)
    with sennit.trace() as calls:
        got, logits = generate(model, input_ids, **options)
    want, plain_logits = generate(plain(name, device), input_ids, **options)
    assert_equal_in_fp32(logits, plain_logits)
    assert torch.equal(got, want)
    return operations(calls)


@every_model
def test_greedy_tokens_equal_the_plain_model(name, device):
    mask = padding([(0, 0), (7, 0)], 9, device)
    assert_generates_the_same(name, device, tokens(2, 9, device), attention_mask=mask)


@every_model
def test_each_call_of_a_mixer_is_ours(name):
    model = patched(name)
    with sennit.trace() as calls:
        generate(model, tokens(1, 9))
    counts = Counter(call.op for call in calls)
    mixers = sum(type(each).__name__ in {f.layer for f in FAMILIES} for each in model.modules())
    attentions = sum(hasattr(each, "is_causal") for each in model.modules())
    pairs = {("causal_conv1d_fn", "causal_conv1d_update"): mixers, MODELS[name][2]: mixers}
    pairs["flash_attn_func", "flash_attn_with_kvcache"] = attentions
    if name in WITHOUT_OUR_ATTENTION:
        pairs["flash_attn_func", "flash_attn_with_kvcache"] = 0
    assert bool(mixers) == (name in HYBRIDS)
    for ops, layers in pairs.items():
        # In newer versions, layers that share their keys take only a prompt's last query.
        shared = getattr(model.config, "num_kv_shared_layers", 0) if layers else 0
        allowed = [[layers - n, 5 * layers + n][: len(ops)] for n in (0, shared)]
        assert [counts[op] for op in ops] in allowed, ops


@pytest.mark.parametrize("name", STATIC)
def test_a_static_cache(name, device):
    options = {"attention_mask": padding([(0, 0), (3, 0)], 5, device)}
    options["cache_implementation"] = "static"
    ran = assert_generates_the_same(name, device, tokens(2, 5, device), **options)
    assert ran & {"flash_attn_with_kvcache", "decode_step"}


@one_of_each
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_short_prompt(name, cache, device):
    assert_generates_the_same(name, device, tokens(1, 2, device), cache_implementation=cache)


@one_of_each
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_with_a_gap_generates_as_it_would_without(name, cache, device):
    input_ids = tokens(2, 4, device)
    mask = torch.tensor([[1, 0, 0, 1], [1, 1, 1, 1]], device=device)
    options = {"attention_mask": mask, "cache_implementation": cache}
    _, got = generate(patched(name, device), input_ids, **options)
    _, want = generate(plain(name, device), input_ids[:1, ::3])
    assert_same_logits(got["logits"][:1], want["logits"])


@every_model
def test_beam_search(name, device):
    assert_generates_the_same(name, device, tokens(1, 5, device), num_beams=2, max_new_tokens=4)


@every_model
def test_prompt_lookup(name, device):
    input_ids = tokens(1, VOCABULARY, device).argsort().clamp(min=3)  # any token has a sequel
    options = {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}
    try:
        generate(plain(name, device), input_ids[:, :4], max_new_tokens=1, **options)
    except ValueError as error:
        pytest.skip(f"the plain model cannot: {error}")
    assert_generates_the_same(name, device, input_ids, **options)


@every_model
def test_a_cache_that_records_its_past_is_cropped(name, device):
    input_ids = tokens(2, 16, device)

    @torch.no_grad()
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        if "recurrent_states_to_keep" in inspect.getsource(transformers.cache_utils):
            cache.activate_past_recording(recurrent_states_to_keep=3)
        else:
            cache.activate_past_recording()
        logits = []
        for start, end, cropped in (0, 7, 0), (7, 11, 2), (9, 10, 1), (9, 12, 3), (9, 16, 0):
            logits.append(on_cache(model.eval(), cache, input_ids[:, start:end])[0])
            if not cache.is_croppable:
                pytest.skip("the plain model's cache cannot be cropped")
            cache.crop(-cropped)
        return torch.cat(logits, 1), int(cache.get_seq_length())

    (want, length), got = run(plain(name, device)), run(patched(name, device))
    assert_same_logits(got[0], want)
    assert got[1] == length


def in_pieces(model, input_ids, lengths, cache):
    return torch.cat([on_cache(model, cache, x)[0] for x in input_ids.split(lengths, 1)], 1)


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "nemotron_h", "lfm2", "mistral"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_prefill_in_pieces_equals_one_pass(name, static, device):
    model, input_ids = patched(name, device).eval(), tokens(2, 20, device)
    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(model.config, max_cache_len=32)
    with torch.no_grad():
        got = in_pieces(model, input_ids, [5, 1, 9, 1, 4], cache)
        assert_equal_in_fp32({"logits": got}, {"logits": model(input_ids).logits})


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mamba2", "llama"])
def test_gradients_flow_through_a_cache(name):
    model, input_ids = patched(name), tokens(2, 12)
    logits = in_pieces(
        model, input_ids, [5, 1, 1, 5], transformers.DynamicCache(config=model.config)
    )
    got = results(model, logits.flatten(0, 1), input_ids.flatten())
    assert_equal_in_fp32(got, train(plain(name), input_ids))


@pytest.mark.gpu
@every_model
def test_bf16_decoding_is_within_rounding(name):
    """Greedy tokens may part at a near tie, so all three models are fed the same ones."""

    def decode(model):
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            return in_pieces(model.eval(), tokens(2, 90, "cuda"), [80, *[1] * 10], cache)[:, 80:]

    exact, rounded = decode(plain(name, "cuda")), decode(plain(name, "cuda").bfloat16())
    got = decode(patched(name, "cuda").bfloat16())
    assert_within(
        {"logits": got}, {"logits": exact}, {"logits": 2 * relative_error(rounded, exact)}
    )
    best, second = exact.topk(2).values.unbind(-1)
    clear = best - second > 2 * (rounded - exact).abs().max()
    assert clear.any()
    assert torch.equal(got.argmax(-1)[clear], exact.argmax(-1)[clear])


def test_real_weights_give_the_same_text(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")
    questions = "What is the capital of France?", "Name a colour."
    inputs = tokenizer.apply_chat_template(
        [[{"role": "user", "content": question}] for question in questions],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    ).to(device)

    def answers():
        output = model.to(device).generate(**inputs, max_new_tokens=12, do_sample=False)
        return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])

    want = answers()
    sennit.hf.patch(model.cpu())
    with sennit.trace() as calls:
        assert answers() == want
    assert "Paris" in want[0]
    assert operations(calls) >= {"flash_attn_varlen_func", "flash_attn_with_kvcache", "swiglu"}
