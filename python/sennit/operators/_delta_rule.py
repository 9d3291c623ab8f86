"""The operators of KDA and of the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._autograd import require_writable
from .._core.types import DeltaRuleOptions
from .._delta_rule import CHUNK, count_chunks, no_backward, require_no_gradients
from . import _tape
from ._library import (
    composite,
    count,
    fake_gradients,
    fill,
    operator,
    or_nothing,
    present,
    sizes,
    spread,
    wants_gradient,
)
from ._refusal import without_backward

# The nine inputs and nine options with which every schema starts.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? A_log, Tensor? dt_bias, "
    "Tensor? initial_state, Tensor? cu_seqlens, float? scale, bool use_qk_l2norm, bool use_gate, "
    "bool use_beta_sigmoid, bool allow_neg_eigval, bool safe_gate, float? lower_bound, "
    "bool state_v_first, bool scalar_gate"
)
_LEADING = (*[("batch", "tokens")] * 5, (), (), ("sequences",), ("offsets",))


def _split(arguments: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
    """The inputs, the options and the rest."""
    return arguments[:9], arguments[9:18], arguments[18:]


def _name(options: DeltaRuleOptions) -> str:
    return "chunk_gated_delta_rule" if options[8] else "chunk_kda"


def _sequences(inputs: Any) -> int:
    return sizes(inputs[0], 1)[0] if inputs[8] is None else count(inputs[8], less=1)


def _state_shape(inputs: Any, options: DeltaRuleOptions) -> tuple[int, int, int]:
    keys, (_, _, heads, values) = sizes(inputs[0], 4)[3], sizes(inputs[2], 4)
    return (heads, values, keys) if options[7] else (heads, keys, values)


def _fake_results(arguments: tuple[Any, ...], like: int) -> tuple[Tensor, Tensor]:
    """o in the dtype of input `like`, and the final state."""
    inputs, options, (output_final_state, *_) = _split(arguments)
    o, shape = inputs[like].new_empty(inputs[2].shape), _state_shape(inputs, options)
    if not output_final_state:
        return o, or_nothing(None, o)
    return o, o.new_empty(_sequences(inputs), *shape, dtype=torch.float32)


@operator(
    f"chunk_delta_rule_backward({_CALL}, Tensor tape, Tensor? d_o, Tensor? d_final_state, "
    "bool[] wanted, str route_setting) -> Tensor[]",
    lambda *arguments: fake_gradients(arguments, arguments[-2]),
)
def _chunk_backward(*arguments: Any) -> list[Tensor]:
    inputs, options, (tape, d_o, d_final_state, wanted, route_setting) = _split(arguments)
    _tape.require_route_setting(route_setting)
    op, requests = _name(options), [... if needed else None for needed in wanted]

    def run(tape: Tensor) -> list[Tensor]:
        given = ((tape, None), (d_o, d_final_state), requests, False)
        return present(_native.chunk_backward(f"{op}_backward", inputs, options, *given))

    return _tape.if_it_fits(
        lambda: run(tape),
        lambda: run(_native.chunk_forward(op, inputs, options, (..., None, None, ...))[3]),
    )


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.options, (output_final_state, _, ctx.route_setting) = _split(inputs)
    ctx.save_for_backward(*tensors, output[2])
    ctx.set_materialize_grads(False)
    if not output_final_state:
        ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_o: Tensor | None, d_final_state: Tensor | None, _: None) -> Any:
    *inputs, tape = ctx.saved_tensors
    rest = (tape, d_o, d_final_state, ctx.needs_input_grad[:8], ctx.route_setting)
    gradients = _chunk_backward(*inputs, *ctx.options, *rest)
    return spread(ctx, _name(ctx.options), gradients, *inputs, d_o, d_final_state)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_fake_results(arguments, 0), arguments[0].new_empty(arguments[-2], dtype=torch.uint8)


@operator(
    f"chunk_delta_rule_forward({_CALL}, bool output_final_state, SymInt tape_bytes, "
    "str route_setting) -> (Tensor, Tensor, Tensor)",
    _fake_forward,
    (_setup, _backward),
)
def _chunk_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, options, (output_final_state, tape_bytes, route_setting) = _split(arguments)
    tape = inputs[0].new_empty(tape_bytes, dtype=torch.uint8)

    def run(into: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        requests = (..., ... if output_final_state else None, None, into)
        o, final_state, *_ = _native.chunk_forward(_name(options), inputs, options, requests)
        return o, or_nothing(final_state, o), tape

    if not tape_bytes:
        return run(None)
    _tape.require_route_setting(route_setting)
    return _tape.if_it_fits(lambda: run(tape), lambda: run(None))


def describe(inputs: Any, options: DeltaRuleOptions) -> _tape.Scan:
    return _tape.describe(_native.chunk_tape_bytes, inputs, _LEADING, options)


@composite(
    f"chunk_delta_rule({_CALL}, bool output_final_state, str route_setting) -> (Tensor, Tensor)"
)
def _chunk(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options, (output_final_state, route_setting) = _split(arguments)
    size = 0
    if wants_gradient(inputs):
        batch, tokens = sizes(inputs[0], 2)
        size = _tape.tape_bytes(describe(inputs, options), batch, tokens, _sequences(inputs))
    o, final_state, _ = _chunk_forward(*inputs, *options, output_final_state, size, route_setting)
    return o, final_state


def _fake_with_states(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, options, (_, _, use_graph) = _split(arguments)
    batch, tokens = sizes(inputs[0], 2)
    chunks = (tokens + CHUNK - 1) // CHUNK
    if inputs[8] is not None and use_graph:
        chunks = torch.sym_max(chunks + _sequences(inputs) - 1, 0)  # type: ignore[no-untyped-call]
    elif inputs[8] is not None:
        chunks = torch.library.get_ctx().new_dynamic_size()  # type: ignore[assignment]
    states = inputs[1].new_empty(batch, chunks, *_state_shape(inputs, options))
    return *_fake_results(arguments, 0), states


@operator(
    f"chunk_delta_rule_with_states({_CALL}, bool output_final_state, Tensor? cu_seqlens_cpu, "
    "bool use_graph) -> (Tensor, Tensor, Tensor)",
    _fake_with_states,
)
def _chunk_with_states(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, options, (output_final_state, *counting) = _split(arguments)
    requests = (..., ... if output_final_state else None, None, None)
    o, final_state, _, _, states, _ = _native.chunk_forward(
        _name(options), inputs, options, requests, lambda: count_chunks(inputs[8], *counting)
    )
    return o, or_nothing(final_state, o), states


@operator(
    f"recurrent_delta_rule({_CALL}, bool output_final_state) -> (Tensor, Tensor)",
    lambda *arguments: _fake_results(arguments, 2),
)
def _recurrent(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options, (output_final_state,) = _split(arguments)
    requests = (..., ... if output_final_state else None)
    o, final_state = _native.recurrent(inputs, options, requests, None, None)
    return o, or_nothing(final_state, o)


@operator(
    f"recurrent_delta_rule_in_place({_CALL}, Tensor(a!) pool, Tensor? indices) -> Tensor",
    lambda q, k, v, *_: v.new_empty(v.shape),
)
def _recurrent_in_place(*arguments: Any) -> Any:
    inputs, options, (pool, indices) = _split(arguments)
    return _native.recurrent(inputs, options, (..., None), pool, indices)[0]


def _typed(options: DeltaRuleOptions) -> tuple[Any, ...]:
    """The functions take anything with a truth value for a flag, and a schema does not."""
    scale, *flags, lower_bound, v_first, scalar_gate = options
    return (scale, *[bool(flag) for flag in flags], lower_bound, bool(v_first), scalar_gate)


def run_chunks(
    inputs: Any,
    options: DeltaRuleOptions,
    output_final_state: bool,
    counting: tuple[int, Any, bool] | None,
) -> tuple[Any, ...]:
    call = (*inputs, *_typed(options), bool(output_final_state))
    if counting:
        require_no_gradients(torch.is_grad_enabled())
        o, final_state, *states = _chunk_with_states(*call, counting[1], bool(counting[2]))
    else:
        o, final_state, *states = _chunk(*call, _tape.route_setting())
    return (o, final_state if output_final_state else None, *states)


def run_tokens(
    inputs: Any,
    options: DeltaRuleOptions,
    output_final_state: bool,
    pool: Any,
    indices: Any,
    out: Any,
) -> tuple[Any, Any]:
    require_writable(initial_state=pool, out=out)
    call, sources, message = (*inputs, *_typed(options)), (*inputs, pool, out), no_backward(options)
    if pool is None:
        o, state = _recurrent(*call, bool(output_final_state))
        state = without_backward(message, state, sources) if output_final_state else None
    else:
        o, state = _recurrent_in_place(*call, pool, indices), pool
    o = without_backward(message, o, sources)
    if pool is not None and wants_gradient(sources):
        pool.copy_(without_backward(message, pool, sources))
    return (o if out is None else fill("out", out, o)), state
