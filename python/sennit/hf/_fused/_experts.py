"""The routers, the experts, and Qwen's block around them."""

from typing import Any

import torch
from torch import Tensor, nn

import sennit

from ..._blocks.linear import Linear
from ..._blocks.plain import are_plain, call, is_plain
from ..._blocks.project import project
from ..._blocks.wide import wide_linear
from ..._core import mode
from .._forward import is_foreign
from ._mlp import activation_of

NAME = "sennit"
# Set on the experts of a patched model: the implementation that they had.
FORMER = "_sennit_former"

# What transformers says of experts whose arithmetic or layout is another.
_OTHERWISE = "has_bias", "is_transposed", "has_post_expert_norm"
_WRAPPED = "a router's weight is not a plain tensor"


def register() -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(NAME, experts)


def find_experts(backbone: nn.Module) -> list[nn.Module]:
    """None if some are a quantiser's, which would look our name up among its own."""
    found = [each for each in backbone.modules() if hasattr(each, "has_gate")]
    homes = (type(each).forward.__module__ for each in found)
    return found if all(home.startswith("transformers.models.") for home in homes) else []


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    routed = hidden_states, top_k_index, top_k_weights
    if (found := own_weights(module)) is None:
        mode.forbid(f"{type(module).__name__} has weights or an activation that our kernels lack")
        return _former(module)(module, *routed)
    return sennit.moe_experts(*routed, *found, module.has_gate).to(hidden_states.dtype)


def own_weights(module: Any) -> tuple[Tensor, Tensor, str] | None:
    """The two stacks of weights and the activation, if our kernels can take them."""
    up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    activation = activation_of(getattr(module, "act_fn", None))
    return (up, down, activation) if activation and _is_usual(module, up, down) else None


def _is_usual(module: Any, up: Tensor, down: Tensor) -> bool:
    if any(getattr(module, name, False) for name in _OTHERWISE) or not module.is_concatenated:
        return False
    if not (are_plain(up, down) and up.dtype.itemsize > 1):
        return False
    gate = module._apply_gate
    return torch.compiler.is_compiling() or (
        getattr(gate, "__name__", "") == "_default_apply_gate" and not is_foreign(gate)
    )


def _former(module: Any) -> Any:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    name = getattr(module, FORMER, "eager")
    if name in ("eager", NAME, None):
        return type(module).forward.__wrapped__
    return ALL_EXPERTS_FUNCTIONS[name]


def softmax_router(router: Any, earlier: Any, /, hidden_states: Tensor) -> Any:
    weight = router.weight
    if not are_plain(weight):
        mode.forbid(_WRAPPED)
        return earlier(hidden_states)
    logits = call(Linear(weight), hidden_states.reshape(-1, router.hidden_dim))
    normalize = getattr(router, "norm_topk_prob", True)
    return logits, *sennit.moe_routing(logits, router.top_k, normalize=normalize)


def sigmoid_router(router: Any, earlier: Any, /, hidden_states: Tensor) -> Any:
    weight, bias = router.weight, router.e_score_correction_bias
    if not are_plain(weight, bias):
        mode.forbid(_WRAPPED)
        return earlier(hidden_states)
    logits = wide_linear(hidden_states.reshape(-1, router.hidden_dim), weight)
    return logits, *sennit.moe_routing(
        logits,
        router.top_k,
        scoring="sigmoid",
        bias=bias,
        groups=router.num_group,
        top_groups=router.topk_group,
        normalize=bool(router.norm_topk_prob),
        scale=router.routed_scaling_factor,
    )


def gated_block(block: Any, earlier: Any, /, hidden_states: Tensor) -> Any:
    """The shared expert has a gate of its own."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    shared = block.shared_expert(x)
    _, weights, index = block.gate(x)
    routed = block.experts(x, index, weights)
    if mode.is_invariant():
        (gate,) = project(x, [block.shared_expert_gate])
        return (routed + sennit.sigmoidglu(gate.expand_as(shared), shared)).view(
            hidden_states.shape
        )
    return routed.addcmul(block.shared_expert_gate(x).sigmoid(), shared).view(hidden_states.shape)


def latent_block(block: Any, earlier: Any, /, hidden_states: Tensor) -> Any:
    """Nemotron-H's routed experts may work between two projections."""
    if is_plain(block.fc1_latent_proj, nn.Identity) or not mode.is_invariant():
        return earlier(hidden_states)
    _, weights, index = block.gate(hidden_states)
    (x,) = project(hidden_states.flatten(0, -2), [block.fc1_latent_proj])
    (routed,) = project(block.experts(x, index, weights), [block.fc2_latent_proj])
    return routed.view(hidden_states.shape) + block.shared_experts(hidden_states)
