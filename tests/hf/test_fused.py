"""A fused model hides nothing: hooks, adapters and subclasses act as they do on the plain one."""

import functools
import pickle
import pydoc

import peft
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import sennit.hf
from hf.cases import (
    assert_equal_in_fp32,
    build,
    operations,
    patched,
    plain,
    results,
    tokens,
    train,
)
from sennit._blocks import convolved
from sennit._core import replay
from sennit.hf._fused import FUSED
from support.checks import assert_within, captured

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")
every_fused = pytest.mark.parametrize("name", FUSED)


@every_fused
def test_without_fusion_only_the_mixers_are_ours(name):
    model = sennit.hf.patch(plain(name), fuse=False)
    with sennit.trace() as calls:
        got = train(model, tokens(2, 40))
    assert not operations(calls) & {"rms_norm", "swiglu", "sqrelu", "apply_rotary_pos_emb"}
    assert_equal_in_fp32(got, train(plain(name), tokens(2, 40)))


@every_fused
def test_a_hook_on_any_module_acts_as_on_the_plain_model(name):
    def halved(model, path):
        def halve(module, inputs, output):
            return 0.5 * output if torch.is_tensor(output) else (0.5 * output[0], *output[1:])

        with model.get_submodule(path).register_forward_hook(halve):
            return train(model, tokens(1, 8), use_cache=False)

    model, before = patched(name), plain(name)
    for path, _ in before.model.layers.named_modules(prefix="model.layers"):
        assert_equal_in_fp32(halved(model, path), halved(before, path))


def test_a_global_hook_sees_every_module():
    def called(model):
        seen, paths = [], {module: path for path, module in model.named_modules()}
        with register_module_forward_hook(lambda module, *_: seen.append(paths.get(module))):
            train(model, tokens(1, 8))
        return sorted(filter(None, seen))

    assert called(patched("qwen3_5")) == called(plain("qwen3_5"))


def test_a_subclass_and_a_parametrization_are_called():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def changed(model):
        layer = model.model.layers[0]
        layer.self_attn.k_proj.__class__ = Doubled
        torch.nn.utils.parametrizations.weight_norm(layer.mlp.down_proj)
        return train(model, tokens(1, 8))

    assert_equal_in_fp32(changed(patched("llama")), changed(plain("llama")))


def test_a_module_with_another_forward_stays_unfused_with_a_warning():
    def changed(model):
        model.model.layers[0].mlp.forward = torch.tanh
        return model

    with pytest.warns(RuntimeWarning, match="leaves LlamaMLP unfused"):
        model = sennit.hf.patch(changed(plain("llama")))
    assert_equal_in_fp32(train(model, tokens(1, 8)), train(changed(plain("llama")), tokens(1, 8)))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"mlp_bias": True, "attention_bias": True}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("kimi_linear", {"q_lora_rank": 24}),
        ("nemotron_h", {"use_bias": True, "mlp_bias": True}),
        ("qwen3_next", {"linear_num_key_heads": 2, "linear_num_value_heads": 4}),
    ],
)
def test_other_configurations(name, changes):
    got = train(sennit.hf.patch(build(name, **changes)), tokens(2, 40))
    assert_equal_in_fp32(got, train(build(name, **changes), tokens(2, 40)))


ADAPTERS = {
    "LoRA": {"lora_alpha": 12},
    "rsLoRA": {"use_rslora": True, "rank_pattern": {"up_proj": 3}},
    "DoRA": {"use_dora": True},
    "some projections": {"target_modules": ["k_proj", "in_proj_z", "o_proj", "in_proj_ba"]},
    "dropout of everything": {"lora_dropout": 1.0},
}


def adapted(model, **options):
    torch.manual_seed(0)
    options = {"r": 8, "target_modules": "all-linear", "init_lora_weights": False} | options
    if "nemotron" in model.config.model_type and options["target_modules"] == "all-linear":
        options["target_modules"] = ["in_proj", "up_proj", "down_proj", "q_proj", "o_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "kimi_linear", "nemotron_h", "qwen3"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_equal_pefts(name, kind, device):
    input_ids = tokens(2, 40, device)
    got, want = (
        train(adapted(make(name), **ADAPTERS[kind]).to(device), input_ids, use_cache=False)
        for make in (patched, plain)
    )
    assert_equal_in_fp32(got, want)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_adapters_with_dropout_are_fused_and_draw_pefts_masks(name, checkpoints, monkeypatch):
    def dropped(model):
        model = adapted(model, lora_dropout=0.3)
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return train(model, tokens(2, 40), use_cache=False)

    want = dropped(plain(name))
    monkeypatch.setattr(torch.nn.functional, "dropout", None)
    assert_equal_in_fp32(dropped(patched(name)), want)


@pytest.mark.parametrize(
    "trained", ["out_proj", "in_proj_b", "conv1d", "A_log", "linear_attn.norm"]
)
def test_one_part_of_a_mixer_may_train_alone(trained):
    def alone(model):
        for label, p in model.named_parameters():
            p.requires_grad_(trained in label)
        return train(model, tokens(2, 20), use_cache=False)

    assert_equal_in_fp32(alone(patched("qwen3_5")), alone(plain("qwen3_5")))


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_large_convolution_goes_back_in_runs_of_channels(name, use_cache, monkeypatch):
    monkeypatch.setattr(convolved, "_JOINED_BYTES", 0)
    monkeypatch.setattr(replay, "_programs", functools.cache(lambda *_: []))
    got, want = (train(make(name), tokens(2, 40), use_cache=use_cache) for make in (patched, plain))
    assert_equal_in_fp32(got, want)


@pytest.mark.parametrize("part", ["linear_attn", "mlp"])
def test_a_plain_block_is_one_node(part):
    block = patched("qwen3_5").model.layers[0].get_submodule(part)
    out = block(torch.ones(1, 8, 64))
    reached = {getattr(node, "variable", None) for node, _ in out.grad_fn.next_functions}
    assert {p for name, p in block.named_parameters() if "proj" in name} <= reached


@pytest.mark.gpu
def test_a_graph_captures_the_loss_and_its_gradients():
    model, ids = patched("qwen3_5").cuda().bfloat16(), tokens(2, 40, "cuda")

    def step():
        loss = model(ids, labels=ids, use_cache=False).loss
        weights = dict(model.model.layers.named_parameters())
        found = torch.autograd.grad(loss, list(weights.values()))
        return {"loss": loss.detach()} | dict(zip(weights, found, strict=True))

    graph, got = captured(step)
    ids.copy_(ids.flip(1))
    graph.replay()
    assert_within(got, step(), dict.fromkeys(got, 1e-2))


def test_the_state_of_an_adapter_is_read_at_each_call():
    def states(model):
        model.add_adapter(
            "other", peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
        )
        yield model(tokens(1, 8)).logits
        with model.disable_adapter():
            yield model(tokens(1, 8)).logits
        model.base_model.set_adapter(["default", "other"])
        yield model(tokens(1, 8)).logits
        model.set_adapter("default")
        model.merge_adapter()
        yield model(tokens(1, 8)).logits
        with model.disable_adapter():
            yield model(tokens(1, 8)).logits

    got, want = (list(states(adapted(make("qwen3_5")))) for make in (patched, plain))
    assert_equal_in_fp32({"logits": torch.cat(got).detach()}, {"logits": torch.cat(want).detach()})


@every_fused
def test_a_second_backward_and_frozen_parts(name):
    def twice(model):
        for label, p in model.named_parameters():
            p.requires_grad_(not any(x in label for x in ("up_proj", "conv1d", "o_proj", "A_log")))
        logits = model(tokens(2, 20), use_cache=False).logits
        logits.square().mean().backward(retain_graph=True)
        return results(model, logits.flatten(0, 1), tokens(2, 20).flatten())

    assert_equal_in_fp32(twice(patched(name)), twice(plain(name)))


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "nemotron_h", "llama"])
def test_fused_layers_save_far_less(name):
    def saved_bytes(model):
        storages, weights = {}, {p.data_ptr() for p in model.parameters()}

        def pack(x):
            storages[x.untyped_storage().data_ptr()] = x
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            model.model(tokens(1, 256), use_cache=False)
        return sum(x.untyped_storage().nbytes() for at, x in storages.items() if at not in weights)

    unfused = sennit.hf.patch(plain(name), fuse=False).bfloat16()
    assert saved_bytes(patched(name).bfloat16()) < 0.8 * saved_bytes(unfused)


def test_a_checkpoint_does_not_run_a_layers_last_activation_again():
    model = patched("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with sennit.trace() as calls:
        train(model, tokens(1, 8))
    ops = [call.op for call in calls]
    assert (ops.count("swiglu"), ops.count("flash_attn_func")) == (2, 4)


def test_a_dispatch_mode_sees_our_operators():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.namespace)
            return op(*args, **kwargs or {})

    seen, model = set(), patched("qwen3_5")
    with Names():
        got = train(model, tokens(1, 8))
    assert "sennit" in seen
    assert_equal_in_fp32(got, train(plain("qwen3_5"), tokens(1, 8)))


@pytest.mark.parametrize("part", ["mlp.up_proj", "mlp.down_proj", "linear_attn.in_proj_qkv"])
def test_a_second_derivative_raises_and_never_counts_as_zero(part):
    model = patched("qwen3_5")
    weight = model.model.layers[0].get_submodule(part).weight
    loss = model(tokens(2, 40), labels=tokens(2, 40)).loss
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(loss + gradient.square().sum(), weight)


@every_fused
def test_a_hook_may_change_a_blocks_output_in_place(name):
    def steered(model):
        def scale(module, inputs, output):
            (output if torch.is_tensor(output) else output[0]).mul_(0.9)

        for layer in model.model.layers:
            for block in layer.children():
                block.register_forward_hook(scale)
        return train(model, tokens(1, 8))

    assert_equal_in_fp32(steered(patched(name)), steered(plain(name)))


def test_a_backward_under_autocast_after_a_forward_without():
    def late(model):
        hidden = model.model(tokens(1, 8)).last_hidden_state
        with torch.autocast("cpu", torch.bfloat16, enabled="forward" in vars(model)):
            hidden.sin().sum().backward()
        found = {name: p.grad for name, p in model.model.named_parameters()}
        return found | {"logits": hidden.detach()}

    assert_equal_in_fp32(late(patched("llama")), late(plain("llama")))


@pytest.mark.filterwarnings("ignore:sennit leaves")
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    "target",
    [
        "transformers.models.llama.modeling_llama.apply_rotary_pos_emb",
        "transformers.models.llama.modeling_llama.LlamaMLP.forward",
        "transformers.models.llama.modeling_llama.LlamaRMSNorm.forward",
        "torch.nn.Linear.forward",
    ],
)
def test_what_a_user_assigns_to_transformers_still_runs(target, patch_first, monkeypatch):
    model, original = patched("llama") if patch_first else plain("llama"), pydoc.locate(target)

    def halved(*args, **kwargs):
        return tree_map(lambda x: 0.5 * x, original(*args, **kwargs))

    monkeypatch.setattr(target, halved)
    model = model if patch_first else sennit.hf.patch(model)
    assert_equal_in_fp32(train(model, tokens(1, 8)), train(plain("llama"), tokens(1, 8)))


def test_a_norm_with_a_wider_weight_gives_that_dtype():
    model = patched("llama").bfloat16()
    assert model.model.norm.float()(torch.ones(2, 64).bfloat16()).dtype == torch.float32


def test_unpatch_reaches_the_copies_that_peft_made():
    model = adapted(patched("llama"), target_modules=["q_proj"], modules_to_save=["mlp", "lm_head"])
    assert b"sennit.hf" not in pickle.dumps(sennit.hf.unpatch(model).merge_and_unload())


def test_an_adapters_scale_may_be_trained():
    def gradient(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
        model, scale = peft.get_peft_model(model, config), torch.tensor(0.7, requires_grad=True)
        model.get_base_model().model.layers[0].mlp.up_proj.scaling["default"] = scale
        model(input_ids=tokens(2, 9), labels=tokens(2, 9)).loss.backward()
        return scale.grad

    want = gradient(plain("qwen3_5"))
    torch.testing.assert_close(gradient(patched("qwen3_5")), want, atol=0, rtol=1e-3)


@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_norms_own_formula_is_followed(on_the_class, monkeypatch):
    models = patched("qwen3_5"), plain("qwen3_5")
    for norm in (model.model.layers[0].input_layernorm for model in models):
        monkeypatch.setattr(type(norm) if on_the_class else norm, "_norm", lambda *x: x[-1].tanh())
    assert_equal_in_fp32(*(train(model, tokens(2, 9)) for model in models))
