"""Batches that reach each product of the decode step, with adapters and real head sizes."""

import copy

import pytest
import torch

import sennit.hf
from hf.cases import build, tokens
from sennit._cli.bench.reference import relative_error
from support.checks import assert_within

pytestmark = [pytest.mark.sanitizer, pytest.mark.filterwarnings("ignore:sennit runs")]

DEVICE = "cuda"
SIZES = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
# The last projection's rows are too long for shared memory.
SIZES |= {"intermediate_size": 7176}


@pytest.mark.parametrize("rows", [1, 3, 16, 17, 70])
def test_a_step_with_adapters_is_as_exact_as_the_plain_model(rows):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=12, target_modules="all-linear", init_lora_weights=False)
    exact = peft.get_peft_model(build("qwen3_5", **SIZES), config).to(DEVICE).eval()
    rounded = copy.deepcopy(exact).bfloat16()
    model, ids = sennit.hf.patch(copy.deepcopy(rounded)), tokens(rows, 3, DEVICE)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    with sennit.trace() as calls:
        got = model.generate(input_ids=ids, max_new_tokens=4, eos_token_id=None, **options)
    assert [call.route for call in calls if call.op == "generate"] == ["fused"]
    with torch.no_grad():
        want, theirs = (it(got.sequences[:, :-1]).logits[:, 3:] for it in (exact, rounded))
    limit = {"logits": 2 * relative_error(theirs, want)}
    assert_within({"logits": torch.stack(got.logits[1:], 1)}, {"logits": want}, limit)
