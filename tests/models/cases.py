"""Small Qwen3.5 checkpoints that transformers writes, and what its plain PyTorch path computes."""

import contextlib
import functools
import inspect
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

# Real head sizes, which the hopper route needs. No other size is a multiple of a tile.
REAL_HEADS = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "eos_token_id": 300,
}
# No default is left standing.
SMALL_HEADS = REAL_HEADS | {
    "num_hidden_layers": 4,
    "layer_types": ["full_attention", "linear_attention"] * 2,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 3,
    "rms_norm_eps": 1e-2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
}
YARN = SMALL_HEADS["rope_parameters"] | {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 48,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}

# The options of `write`.
CHECKPOINTS = {
    "real heads": {"sizes": REAL_HEADS},
    "untied": {},
    "tied": {"tied": True},
    "sharded": {"max_shard_size": "200KB"},
    "multimodal": {"multimodal": True, "tied": True, "max_shard_size": "400KB"},
    "mixed dtypes": {"dtypes": (torch.bfloat16, torch.float32, torch.float16, torch.float64)},
    "yarn": {"sizes": SMALL_HEADS | {"rope_parameters": YARN, "max_position_embeddings": 192}},
    "only linear": {"sizes": SMALL_HEADS | {"layer_types": ["linear_attention"] * 4}},
    "only full": {"sizes": SMALL_HEADS | {"layer_types": ["full_attention"] * 4}},
}


def _two_layers(hidden, intermediate, heads, key_value_heads, linear_heads):
    sizes = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "linear_num_key_heads": linear_heads[0],
        "linear_num_value_heads": linear_heads[1],
    }
    return {"sizes": REAL_HEADS | sizes}


# For a GPU, whose kernels cut a matrix by the length of its rows.
WIDE_CHECKPOINTS = {
    "every row length": _two_layers(72, 5128, 6, 2, (1, 21)),
    "0.8B widths": _two_layers(1024, 3584, 8, 2, (16, 16)),
    "4B widths": _two_layers(2560, 9216, 16, 4, (16, 32)),
}

_ROOT = tempfile.TemporaryDirectory(prefix="sennit-models-")


def randomize(model):
    """Norms far from their neutral value, and heads that remember from a few tokens to hundreds.

    Matrices are exact in bf16 and, but for their tiniest entries, in fp16.
    """
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.data = torch.linspace(-5, 0, len(weight))
        elif weight.dim() == 1:
            weight.data = 0.4 * noise + name.endswith("linear_attn.norm.weight")
        else:
            weight.data = (noise * weight[0].numel() ** -0.5).bfloat16().float()


def write(folder, sizes=SMALL_HEADS, *, tied=False, multimodal=False, dtypes=(), **saving):
    """Returns the model that was saved, in fp32."""
    text = json.loads(json.dumps(sizes))
    if multimodal:
        config = transformers.Qwen3_5Config(
            text_config=text, vision_config=VISION, tie_word_embeddings=tied
        )
        model = modeling.Qwen3_5ForConditionalGeneration(config)
    else:
        config = transformers.Qwen3_5TextConfig(**text, tie_word_embeddings=tied)
        model = modeling.Qwen3_5ForCausalLM(config)
    model.set_attn_implementation("eager")
    randomize(model)
    for index, weight in enumerate(model.parameters() if dtypes else ()):
        weight.data = weight.data.to(dtypes[index % len(dtypes)])
    model.save_pretrained(folder, **saving)
    return model.float().eval().requires_grad_(False)


@functools.cache
def checkpoint(name):
    """A folder that nobody may change, and transformers' model."""
    folder = Path(_ROOT.name, name)
    return folder, write(folder, **(CHECKPOINTS | WIDE_CHECKPOINTS)[name])


def tokens(count, seed=0):
    return torch.randint(300, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@contextlib.contextmanager
def plain_path():
    """Without the kernels of other packages, which transformers takes if they are installed."""
    names = (
        "causal_conv1d_fn",
        "causal_conv1d_update",
        "torch_chunk_gated_delta_rule",
        "torch_recurrent_gated_delta_rule",
    )
    plain = {name: inspect.unwrap(getattr(modeling, name)) for name in names}
    with mock.patch.multiple(modeling, **plain):
        yield


@plain_path()
def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


@plain_path()
def greedy_of(model, ids, count):
    prompt = torch.tensor([ids])
    text = model.generate(prompt, max_new_tokens=count, do_sample=False)
    return text[0, len(ids) :].tolist()


@plain_path()
def buffers_of(model, index, x):
    """What transformers' layer computes from x on the way, under the names of our scratch."""
    layer, seen = model.model.layers[index], {}
    full = hasattr(layer, "self_attn")

    def recording(name, function):
        def call(*args, **kwargs):
            seen[name] = args, function(*args, **kwargs)
            return seen[name][1]

        return call

    with contextlib.ExitStack() as stack:
        for name, module in layer.named_modules():
            stack.enter_context(
                mock.patch.object(module, "forward", recording(name, module.forward))
            )
        for name in "apply_rotary_pos_emb", "eager_attention_forward", "causal_conv1d_fn":
            stack.enter_context(
                mock.patch.object(modeling, name, recording(name, getattr(modeling, name)))
            )
        angles = model.model.rotary_emb(x, torch.arange(len(x)).expand(3, 1, -1))
        causal = torch.full((1, 1, len(x), len(x)), -torch.inf, dtype=x.dtype).triu(1)
        x_out = layer(x[None], angles, causal if full else None)[0]

    mixer = _full_attention(seen) if full else _linear_attention(seen)
    return {
        "x_norm": seen["input_layernorm"][1][0],
        **mixer,
        "x_resid": seen["post_attention_layernorm"][0][0][0],
        "x_norm2": seen["post_attention_layernorm"][1][0],
        "gate_act": seen["mlp.act_fn"][1][0],
        "up_act": seen["mlp.up_proj"][1][0],
        "x_out": x_out,
    }


def _full_attention(seen):
    q_split, k = (seen[f"self_attn.{name}_norm"][0][0][0] for name in "qk")
    q_full = seen["self_attn.q_proj"][1].view(*q_split.shape[:2], -1)
    q_rotated, k_rotated = (each[0].transpose(0, 1) for each in seen["apply_rotary_pos_emb"][1])
    return {
        "q_full": q_full,
        "q_split": q_split,
        "gate_split": q_full.chunk(2, -1)[1],
        "k": k,
        "v": seen["self_attn.v_proj"][1].view_as(k),
        "q_norm_out": q_rotated,
        "k_norm_out": k_rotated,
        "attn_out": seen["eager_attention_forward"][1][0][0],
        "gated_attn": seen["self_attn.o_proj"][0][0][0],
        "o": seen["self_attn.o_proj"][1][0],
    }


def _linear_attention(seen):
    a = seen["linear_attn.in_proj_a"][1][0]
    y, z = (each.reshape(*a.shape, -1) for each in seen["linear_attn.norm"][0])
    return {
        "u": seen["linear_attn.in_proj_qkv"][1][0],
        "z": z,
        "a": a,
        "b": seen["linear_attn.in_proj_b"][1][0],
        "c": seen["causal_conv1d_fn"][1][0].T,
        "y": y,
        "gated": seen["linear_attn.out_proj"][0][0][0],
        "o": seen["linear_attn.out_proj"][1][0],
    }
