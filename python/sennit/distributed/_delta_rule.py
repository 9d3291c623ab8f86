"""KDA and the gated delta rule across ranks. States are [K, V] here, whatever the caller's are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._ops.delta_rule import read_keywords
from ._arguments import Arguments, refuse_flag, refuse_packing, shard_layout, whole_states
from ._chunks import CHUNK, cut, outer_sums
from ._layout import Piece
from ._ranks import Ranks
from ._relay import carry
from ._scan import Kept, Spread, scan

_SET_HERE = ("initial_state", "output_final_state", "state_v_first", "cu_seqlens", "kwargs")
_FOR_ENGINES = ("ssm_state_indices", "has_initial_state", "checkpoint_offsets", "checkpoint_state")
_MOST_PARTS = 8
# What starting a wave of blocks and carrying a state through one part cost, in tokens of a scan.
_PART_COST = 128


def delta_rule(
    context: Ranks, function: Callable[..., Any], arguments: Arguments
) -> tuple[Tensor, Tensor | None]:
    with context._sharing_errors():
        keywords, v_first = arguments["kwargs"], arguments["state_v_first"]
        v_first = arguments["state_v_first"] = read_keywords(function.__name__, keywords, v_first)
    o, final = scan(
        context, function.__name__, arguments, lambda: _DeltaRule(context, function, arguments)
    )
    return o, final.mT.contiguous() if v_first and final is not None else final


class _DeltaRule:
    """A shard inside its sequences goes in parts that fill the device. Their summaries give each
    its state, so the operation runs them all at once, and need not find summaries of its own.
    """

    def __init__(self, context: Ranks, function: Callable[..., Any], arguments: Arguments):
        refuse_packing(arguments, "cu_seqlens", "cu_seqlens_cpu")
        refuse_flag(arguments, "return_intermediate_states")
        for name in _FOR_ENGINES:
            if arguments[name] is not None:
                raise NotImplementedError(f"{name} is not supported with cp_context")
        gates = {"g": 4 if function.__name__ == "chunk_kda" else 3, "beta": 3}
        shapes = {"q": 4, "k": 4, "v": 4} | {
            n: d for n, d in gates.items() if arguments[n] is not None
        }
        self.layout = shard_layout(context, arguments, **shapes)
        self.crossings = self.layout.by_sequence

        self._function = function
        self._tokens: dict[str, Tensor] = {name: arguments[name] for name in shapes}
        self._options = {n: x for n, x in arguments.items() if n not in (*shapes, *_SET_HERE)}
        keys, (heads, values) = arguments["k"].shape[3], arguments["v"].shape[2:]
        self.state_shape, self.transition_shape = (heads, keys, values), (heads, keys, keys)

        v_first, self.wants_final = (
            arguments["state_v_first"],
            bool(arguments["output_final_state"]),
        )
        shape = (self.crossings.states, *((heads, values, keys) if v_first else self.state_shape))
        initial = whole_states(arguments, "initial_state", shape, self.layout.device)
        self.initial = initial.mT if v_first and initial is not None else initial
        self._size = _part_size(arguments["v"]) if self.layout.is_inside else None
        self._parts: dict[str, Tensor] = {}

    def advance(self, piece: Piece, initial: Tensor | None) -> Tensor:
        if self._size is None:
            final: Tensor = self._call(self._cut(piece), initial, True)[1]
            return final
        self._parts["added"] = self._by_part(self._in_parts(self._tokens, None)[1])
        return carry(self._response()[1], self._parts["added"])

    def respond(self, piece: Piece) -> tuple[Tensor, Kept]:
        if self._size is None:
            tokens, identity = self._probe(self._cut(piece))
            reads, whole = self._call(tokens, identity.expand(len(tokens["v"]), -1, -1, -1), True)
            return whole, (reads, None)
        reads, transitions = self._response()
        later = transitions[:, 1:]
        whole = carry(later, later.new_zeros(later.shape[-1]).expand_as(later), transitions[:, 0])
        return whole, (reads, transitions)

    @staticmethod
    def pull(dout: Tensor, kept: Kept) -> tuple[Tensor, Spread | None]:
        reads, transitions = kept
        assert reads is not None
        chunks = outer_sums(reads, dout)
        if transitions is None:
            return chunks.sum(1), None
        parts = transitions.shape[1]
        if spare := -chunks.shape[1] % parts:
            chunks = pad(chunks, (0, 0, 0, 0, 0, 0, 0, spare))
        pulled = chunks if chunks.shape[1] == parts else chunks.unflatten(1, (parts, -1)).sum(2)

        def spread(dleaving: Tensor) -> Tensor:
            return carry(transitions, pulled, dleaving, backward=True, each=True).flatten(0, 1)

        return carry(transitions, pulled, backward=True), spread

    def run(self, initial: Tensor | None, wants_final: bool) -> tuple[Tensor, Tensor | None]:
        if self._size is not None:
            assert initial is not None
            steps = self._parts["transitions"], self._parts["added"]
            starts = carry(*steps, initial.detach(), each=True).flatten(0, 1)
            if initial.requires_grad:  # which it is owed, though none of it is this rank's
                starts[:0] = initial[:0]
            return self._in_parts(self._tokens, starts)
        tokens, offsets = self._tokens, None
        if self.layout.packed:
            tokens, offsets = _end_to_end(tokens), self.layout.local_offsets
        o, final = self._call(tokens, initial, wants_final, offsets)
        return o.view(self._tokens["v"].shape), final

    def _probe(self, tokens: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """Without values, an identity state ends as M, and o is what each token reads of it."""
        v, (heads, keys, _) = tokens["v"], self.transition_shape
        rows, length = v.shape[:2]
        # The heads of neighbouring tokens overlap, so these zeros take little memory.
        zeros = v.new_zeros((rows * length + heads) * keys)
        v = zeros.as_strided((rows, length, heads, keys), (length * keys, keys, keys, 1))
        identity = torch.eye(keys, dtype=torch.float32, device=v.device)
        return tokens | {"v": v}, identity.expand(heads, -1, -1)

    def _response(self) -> tuple[Tensor, Tensor]:
        """The reads of the whole shard, and each part's M."""
        if "reads" not in self._parts:
            tokens, identity = self._probe(self._tokens)
            count = self.layout.batch * self._parts["added"].shape[1]
            reads, final = self._in_parts(tokens, identity.expand(count, -1, -1, -1))
            self._parts |= {"reads": reads, "transitions": self._by_part(final)}
        return self._parts["reads"], self._parts["transitions"]

    def _in_parts(self, tokens: dict[str, Tensor], starts: Tensor | None) -> tuple[Tensor, Tensor]:
        """o, and the final state of each part."""
        assert self._size is not None
        v, offsets = tokens["v"], None
        rows, length = v.shape[:2]
        if length % self._size:
            tokens, offsets = _end_to_end(tokens), cut(rows, length, self._size, v.device)
        else:
            tokens = {name: x.reshape(-1, self._size, *x.shape[2:]) for name, x in tokens.items()}
        o, final = self._call(tokens, starts, True, offsets)
        return o.view(v.shape), final

    def _by_part(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, 0, (self.layout.batch, -1))

    def _cut(self, piece: Piece) -> dict[str, Tensor]:
        return {name: piece.of(x) for name, x in self._tokens.items()}

    def _call(
        self,
        tokens: dict[str, Tensor],
        initial: Tensor | None,
        wants_final: bool,
        offsets: Tensor | None = None,
    ) -> Any:
        states = {"initial_state": initial, "output_final_state": wants_final}
        return self._function(**tokens, **self._options, **states, cu_seqlens=offsets)


def _end_to_end(tokens: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.flatten(0, 1)[None] for name, x in tokens.items()}


def _part_size(v: Tensor) -> int | None:
    """In whole chunks of `outer_sums`, or None if the shard is best left whole."""
    rows, length, heads, _ = v.shape
    chunks, processors = -(-length // CHUNK), _processors(v.device)

    def size(parts: int) -> int:
        return min(-(-chunks // parts) * CHUNK, length)

    def cost(parts: int) -> int:
        waves = -(-rows * heads * parts // processors)
        return waves * (size(parts) + _PART_COST) + parts * _PART_COST

    best = min(range(1, _MOST_PARTS + 1), key=cost)
    return size(best) if size(best) < length else None


def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count
