"""Which tier a call takes, and what captures, threads and copies do to it."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sennit.hf
from hf.cases import (
    build,
    letter_tokenizer,
    plain,
    tokens,
)
from hf.generate.checks import (
    assert_like_the_loop,
    assert_same_output,
    each_tier,
    loop,
    on_tier,
    prompts,
    run,
)
from sennit.hf._generate import _captured, _fused, _obstacles, _steps

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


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


def test_a_weight_that_is_a_buffer_is_captured():
    model = on_tier("llama", "fused")
    up = model.model.layers[0].mlp.up_proj
    weight = up._parameters.pop("weight").data
    up.register_buffer("weight", weight)
    assert_like_the_loop(model, "captured", **prompts())


def test_dora_is_captured(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, use_dora=True)
    model = peft.get_peft_model(on_tier("llama", "fused", device), config).eval()
    assert_like_the_loop(model, "captured", **prompts(device))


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


def test_a_norm_with_its_own_formula_is_captured():
    model = on_tier("qwen3_5", "fused")
    model.model.norm._norm = torch.tanh
    assert_like_the_loop(model, "captured", **prompts())


@pytest.mark.gpu
def test_a_capture_that_finds_no_memory_gets_what_torch_has_cached(monkeypatch):
    model, emptied, forward = on_tier("llama", "captured", "cuda"), [], torch.nn.Embedding.forward

    def embed(module, ids):
        if torch.cuda.is_current_stream_capturing() and not emptied:
            raise torch.OutOfMemoryError
        return forward(module, ids)

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    monkeypatch.setattr(torch.nn.Embedding, "forward", embed)
    monkeypatch.setattr(_obstacles, "in_model", lambda model, parts: None)
    assert_like_the_loop(model, "captured", **prompts("cuda"))
    assert emptied
