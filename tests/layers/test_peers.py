"""Each layer against the one of transformers that it is arranged like, with the same weights."""

import collections

import pytest
import torch
from torch.func import functional_call

from sennit import layers
from support.checks import assert_within
from support.hybrid import HIDDEN, make_layer, step, tokens

transformers = pytest.importorskip("transformers")


def kimi_linear(ours):
    from transformers.models.kimi_linear import modeling_kimi_linear as theirs

    config = transformers.KimiLinearConfig(
        hidden_size=HIDDEN, linear_num_heads=2, linear_head_dim=16, rms_norm_eps=1e-5
    )
    q, k, v = ours.qkv_proj.weight.chunk(3)
    weights = {
        "q_proj.weight": q,
        "k_proj.weight": k,
        "v_proj.weight": v,
        "conv1d.weight": ours.conv.weight[:, None],
        "forget_gate.f_a_proj.weight": ours.decay_proj[0].weight,
        "forget_gate.f_b_proj.weight": ours.decay_proj[1].weight,
        "forget_gate.dt_bias": ours.dt_bias,
        "forget_gate.A_log": ours.A_log.view(1, 1, -1, 1),
        "b_proj.weight": ours.beta_proj.weight,
        "g_a_proj.weight": ours.gate_proj[0].weight,
        "g_b_proj.weight": ours.gate_proj[1].weight,
        "o_norm.weight": ours.norm.weight,
        "o_proj.weight": ours.out_proj.weight,
    }
    layer = theirs.KimiLinearDeltaAttention(config, 0)
    return lambda x: functional_call(layer, weights, x, strict=True)


def qwen_config():
    return transformers.Qwen3_5TextConfig(
        hidden_size=HIDDEN,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        attn_implementation="sdpa",
    )


def qwen_linear(ours):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

    weights = {
        "in_proj_qkv.weight": ours.qkv_proj.weight,
        "in_proj_z.weight": ours.gate_proj.weight,
        "in_proj_a.weight": ours.decay_proj.weight,
        "in_proj_b.weight": ours.beta_proj.weight,
        "conv1d.weight": ours.conv.weight[:, None],
        "A_log": ours.A_log,
        "dt_bias": ours.dt_bias,
        "norm.weight": ours.norm.weight,
        "out_proj.weight": ours.out_proj.weight,
    }
    layer = theirs.Qwen3_5GatedDeltaNet(qwen_config(), 0)
    return lambda x: functional_call(layer, weights, x, strict=True)


def qwen_attention(ours):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

    by_head = [part.weight.view(4, 16, HIDDEN) for part in (ours.q_proj, ours.gate_proj)]
    weights = {
        "q_proj.weight": torch.cat(by_head, dim=1).flatten(0, 1),
        "k_proj.weight": ours.k_proj.weight,
        "v_proj.weight": ours.v_proj.weight,
        "q_norm.weight": ours.q_norm.weight - 1,
        "k_norm.weight": ours.k_norm.weight - 1,
        "o_proj.weight": ours.out_proj.weight,
    }
    config = qwen_config()
    layer, rotary = theirs.Qwen3_5Attention(config, 3), theirs.Qwen3_5TextRotaryEmbedding(config)

    def call(x):
        angles = rotary(x, torch.arange(x.shape[1]).expand(3, len(x), -1))
        return functional_call(layer, weights, (x, angles, None), strict=True)[0]

    return call


def nemotron(ours):
    from transformers.models.nemotron_h import modeling_nemotron_h as theirs

    config = transformers.NemotronHConfig(
        hidden_size=HIDDEN, mamba_num_heads=4, mamba_head_dim=8, ssm_state_size=16, n_groups=2
    )
    projections = (ours.gate_proj, ours.xbc_proj, ours.dt_proj)
    weights = {
        "in_proj.weight": torch.cat([part.weight for part in projections]),
        "conv1d.weight": ours.conv.weight[:, None],
        "conv1d.bias": ours.conv.bias,
        "A_log": ours.A_log,
        "dt_bias": ours.dt_bias,
        "D": ours.D,
        "norm.weight": ours.norm.weight,
        "out_proj.weight": ours.out_proj.weight,
    }
    layer = theirs.NemotronHMamba2Mixer(config, 0).eval()
    layer.time_step_limit = (0.0, float("inf"))
    return lambda x: functional_call(layer, weights, x, strict=True)


@pytest.mark.parametrize(
    ("kind", "options", "peer"),
    [
        (layers.KDA, {"num_v_heads": 2, "lower_bound": None}, kimi_linear),
        (layers.GatedDeltaRule, {}, qwen_linear),
        (layers.GatedAttention, {}, qwen_attention),
        (layers.Mamba2, {}, nemotron),
    ],
)
def test_outputs_and_gradients_equal_those_of_transformers(kind, options, peer):
    torch.manual_seed(0)
    layer, x = make_layer(kind, **options), tokens(2, 70)
    for parameter in layer.parameters():
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    limits = collections.defaultdict(lambda: 2e-4)
    assert_within(step(layer, layer, x), step(peer(layer), layer, x), limits)
