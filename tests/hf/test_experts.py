"""Sparse models on our routing and experts equal the plain ones."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

import sennit.hf
from hf.cases import assert_equal_in_fp32, every_sparse, operations, sparse, tokens, train
from support.checks import assert_within
from support.tracing import needs_whole_graphs

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


def assert_trains_alike(make, device="cpu"):
    """Returns the operations that ran."""
    model = sennit.hf.patch(make()).to(device)
    with sennit.trace() as calls:
        got = train(model, tokens(2, 20, device))
    assert_equal_in_fp32(got, train(make().to(device), tokens(2, 20, device)))
    return operations(calls)


@every_sparse
def test_logits_and_gradients_are_the_plain_models(name, device):
    ran = assert_trains_alike(lambda: sparse(name), device)
    assert {"moe_routing", "moe_routing_backward", "moe_experts", "moe_experts_backward"} <= ran


def test_nemotrons_latent_experts():
    assert "moe_experts" in assert_trains_alike(lambda: sparse("nemotron_h", moe_latent_size=16))


def test_the_routers_loss_and_logits_are_kept():
    def balanced(model):
        output = model(tokens(2, 20), labels=tokens(2, 20), output_router_logits=True)
        output.loss.backward()
        found = {name: p.grad for name, p in model.named_parameters()}
        return found | {
            "logits": torch.cat(output.router_logits).detach(),
            "aux": output.aux_loss.detach(),
        }

    model = sparse(router_aux_loss_coef=0.5)
    assert_equal_in_fp32(balanced(sennit.hf.patch(copy.deepcopy(model))), balanced(model))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h"])
def test_autocast_over_fp32_weights(name, device):
    def lowered(model, enabled):
        block = next(each for each in model.to(device).modules() if hasattr(each, "experts"))
        x = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)).to(device)
        _, weights, index = block.gate(x)
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            out = block.experts(x, index, weights)
        out.square().sum().backward()
        return {"out": out.detach()} | {
            n: p.grad for n, p in block.named_parameters() if p.grad is not None
        }

    got, want = lowered(sennit.hf.patch(sparse(name)), True), lowered(sparse(name), False)
    assert {x.dtype for x in got.values()} == {torch.float32}
    assert_within(got, want, dict.fromkeys(want, 2e-2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_sigmoid_router_keeps_its_logits_in_fp32(dtype, device):
    def routed(model):
        router = model.model.layers[1].mlp.gate
        router.weight.data.mul_(1.01)  # no longer exact in bf16
        router.to(device, dtype)
        x = torch.randn(1024, 64, generator=torch.Generator().manual_seed(0))
        x = x.to(device, torch.bfloat16).requires_grad_()
        logits, weights, _ = router(x)
        assert logits.dtype == weights.dtype == torch.float32
        weights.square().sum().backward()
        return {"logits": logits.detach(), "dx": x.grad, "dweight": router.weight.grad}

    got, want = routed(sennit.hf.patch(sparse("kimi_linear"))), routed(sparse("kimi_linear"))
    assert_within(got, want, {"logits": 1e-6, "dx": 6e-3, "dweight": 6e-3})


def test_lora_on_the_experts_is_pefts():
    def adapted():
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        options = {"target_modules": [], "target_parameters": targets, "init_lora_weights": False}
        return peft.get_peft_model(sparse(), peft.LoraConfig(r=2, **options))

    assert "moe_experts_backward" in assert_trains_alike(adapted)


@pytest.mark.parametrize(
    ("former", "name", "value"),
    [
        ("batched_mm", "_apply_gate", lambda x: x.clamp(-1, 1).unflatten(-1, (2, -1)).prod(-2)),
        ("eager", "act_fn", torch.nn.GELU()),
    ],
)
def test_experts_with_other_arithmetic_keep_their_implementation(former, name, value):
    def changed():
        model = sparse(experts_implementation=former)
        for layer in model.model.layers:
            setattr(layer.mlp.experts, name, value)
        return model

    assert "moe_experts" not in assert_trains_alike(changed)


def test_unpatch_and_no_fusion_leave_the_former_implementation(tmp_path):
    model = sennit.hf.patch(sparse(experts_implementation="batched_mm"))
    copied = pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path)
    assert "sennit" not in (tmp_path / "config.json").read_text()
    assert transformers.AutoConfig.from_pretrained(tmp_path)._experts_implementation is None
    for each in sennit.hf.unpatch(copied), sennit.hf.patch(model, fuse=False):
        assert each.config._experts_implementation == "batched_mm"
    assert b"sennit" not in pickle.dumps(copied)


@needs_whole_graphs
def test_a_compiled_block_has_no_graph_break():
    torch.compiler.reset()
    block = sennit.hf.patch(sparse()).model.layers[0].mlp
    x = torch.randn(2, 9, 64, requires_grad=True)
    forms = block, torch.compile(block, backend="aot_eager", fullgraph=True)
    want, got = ({"logits": torch.autograd.grad(f(x).square().sum(), x)[0]} for f in forms)
    assert_equal_in_fp32(got, want)
