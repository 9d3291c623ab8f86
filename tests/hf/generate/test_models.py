"""The fast tiers give the plain loop's results for each family, on its live weights."""

import copy
import weakref

import pytest
import torch

from hf.cases import (
    MODELS,
    SPARSE,
    WITH_EXPERTS,
    assert_same_logits,
    build,
    one_of_each,
    padding,
    plain,
    sparse,
    tokens,
    with_vision,
)
from hf.generate.checks import (
    assert_like_the_loop,
    each_tier,
    on_tier,
    prompts,
    run,
)
from sennit._cli.bench.reference import relative_error
from sennit.hf._fused import FUSED
from support.checks import assert_within

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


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
def test_images_shift_the_positions(tier, device):
    model, image = with_vision()
    model, input_ids = on_tier(model, tier, device), tokens(1, 9, device)
    input_ids[:, 2:6] = 2
    inputs = {name: x.to(device) for name, x in image.items()}
    inputs |= {"mm_token_type_ids": (input_ids == 2).int(), "suppress_tokens": [2]}
    assert_like_the_loop(model, tier, input_ids, **inputs)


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


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("patch_first", [True, False], ids=["patch, PEFT", "PEFT, patch"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("name", "method"), [("llama", "Prompt"), ("qwen3_5", "Prompt"), ("llama", "Prefix")]
)
def test_padded_prompts_follow_pefts_virtual_tokens(name, method, side, patch_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        config = getattr(peft, f"{method}TuningConfig")(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(model, config).eval()

    def logits(model, ids, mask):
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        out = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=4, **options)
        return torch.stack(out.logits, 1)

    model = adapt(on_tier(name, "fused")) if patch_first else on_tier(adapt(plain(name)), "fused")
    ids, mask = tokens(2, 9), padding([(0, 0), (5, 0) if side == "left" else (0, 5)], 9)
    short, before = ids[1:, mask[1] != 0], adapt(plain(name))
    ones = torch.ones_like(short)
    assert_same_logits(logits(model, ids, mask)[1:], logits(before, short, ones))
    got = model(input_ids=ids, attention_mask=mask).logits[1:, -9:][:, mask[1] != 0]
    assert_same_logits(got, before(input_ids=short, attention_mask=ones).logits[:, -4:])
