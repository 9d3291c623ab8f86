"""A byte-level language model in which only KDA carries anything from one token to the next."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import sennit

VOCABULARY = 256


def _normalize(x: Tensor) -> Tensor:
    return functional.rms_norm(x, [x.shape[-1]], eps=1e-5)


class Mixer(nn.Module):
    """A KDA layer, with the norm, the gate and the sigmoid left to the kernel."""

    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.head_shape = (heads, head_size)
        self.project = nn.Linear(width, 5 * width, bias=False)
        self.beta = nn.Linear(width, heads)
        self.out = nn.Linear(width, width, bias=False)
        self.A_log = nn.Parameter(torch.zeros(heads))
        # A head's channels start with memories that range from one token to a hundred.
        self.dt_bias = nn.Parameter(torch.linspace(-6, 0, head_size).repeat(heads))

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Starts a text with the chunked kernel, or continues from `state` with the decode one."""
        q, k, v, g, out_gate = self.project(x).unflatten(-1, (5, *self.head_shape)).unbind(-3)
        kda = partial(sennit.chunk_kda if state is None else sennit.fused_recurrent_kda, q, k, v, g)
        o, state = kda(
            self.beta(x),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            lower_bound=-5.0,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            initial_state=state,
            output_final_state=not self.training,
        )
        return self.out((_normalize(o) * functional.silu(out_gate)).flatten(-2)), state


class Block(nn.Module):
    """A mixer and a gated feed-forward layer, each added to the residual stream."""

    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.mixer = Mixer(heads, head_size)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        mixed, state = self.mixer(_normalize(x), state)
        x = x + mixed
        gate, value = self.up(_normalize(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * value), state


class Model(nn.Module):
    """Maps bytes to the next bytes' logits. In eval mode it also returns each layer's state."""

    def __init__(self, layers: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, heads * head_size)
        self.blocks = nn.ModuleList(Block(heads, head_size) for _ in range(layers))
        self.unembed = nn.Linear(heads * head_size, VOCABULARY)

    def forward(
        self, tokens: Tensor, states: list[Tensor | None] | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        states = list(states or [None] * len(self.blocks))
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            x = self.embed(tokens.long())
            for layer, block in enumerate(self.blocks):
                x, states[layer] = block(x, states[layer])
            return self.unembed(_normalize(x)).float(), states
