"""What the laws run of Mamba-2."""

import math
from dataclasses import replace
from functools import partial

import torch

from ops.ssd import reference
from ops.ssd.cases import (
    CHUNK_STATE,
    CUMSUM,
    INPUTS,
    LIMITS,
    SCAN,
    UPDATE,
    VARLEN,
    VARLEN_STATE,
    Case,
    exact_varlen,
    rows,
)
from support.calls import Call
from support.checks import offsets, only
from support.draws import FLOATS, INDICES, flag, length, lengths, pooled, usually
from support.records import Record

_ACTIVATIONS = ("x", "B", "C", "z")


def _scan(case, return_final_states=True, **changes):
    arguments, dout, dstates = case.training()
    arguments |= changes
    arguments["return_final_states"] = return_final_states
    incoming = {"out": dout} | ({"final_states": dstates} if return_final_states else {})
    more = {"wrt": INPUTS, "lowered": _ACTIVATIONS, "varies_with": ("wanted",)}
    return Call(SCAN.function, SCAN.reference, arguments, incoming, LIMITS, torch.bfloat16, **more)


def _call(operation, arguments, exact=None):
    return Call(
        operation.function,
        exact or operation.reference,
        only(arguments, "x" if "x" in arguments else "dt") | arguments,
        dict.fromkeys(operation.returned),
        LIMITS,
        torch.bfloat16,
        written=operation.written,
        lowered=_ACTIVATIONS,
        from_host=("last_chunk_indices", "cu_chunk_seqlens") * (operation is VARLEN_STATE),
        varies_with=("strides",),
    )


def _exact_varlen(out, intermediate_chunk_indices=None, **arguments):
    states, y = exact_varlen(out, **arguments)
    out.copy_(y)
    if intermediate_chunk_indices is None:
        return states
    every, _ = exact_varlen(out, **arguments, return_intermediate_states=True)
    return states, every[intermediate_chunk_indices]


def _exact_update(state, state_batch_indices=slice(None), **arguments):
    out, state[state_batch_indices] = reference.selective_state_update(
        state[state_batch_indices], **arguments
    )
    return out


def _draw_case(random, **fixed):
    any_sizes = random.randint(1, 256), random.randint(1, 256)
    tuned_sizes = 8 * random.randint(1, 16), random.choice([64, 128, 256])
    P, N = random.choice([(64, 128), (64, 128), tuned_sizes, any_sizes])
    groups = random.randint(1, 3)
    drawn = {
        "heads": groups * random.randint(1, 4),
        "chunk_size": random.choice([16, 64, 128, 256]),
        "rates": tuple(10 ** random.uniform(-4, 1) for _ in range(2)),
        "D": random.choice([None, "head", "head", "channel"]),
        "z": flag(random, 0.3),
        "limit": usually(random, (0.0, math.inf), [(1e-3, math.inf), (1e-4, 0.1)]),
        "dtype": usually(random, torch.bfloat16, FLOATS),
        "dt_dtype": random.choice([None, torch.float32]),
        "index_dtype": random.choice(INDICES),
        "seed": random.randrange(1000),
    }
    drawn |= {f"{name}_dtype": random.choice(FLOATS) for name in ("parameter", "state")}
    drawn |= {name: flag(random, 0.7) for name in ("bias", "softplus", "state")}
    return Case(groups=groups, P=P, N=N, **drawn | fixed)


def _draw_scan(random):
    shape = {"lengths": lengths(random)} if flag(random) else {"tokens": length(random)}
    case, packing = _draw_case(random, batch=random.randint(1, 3), **shape), {}
    if case.lengths is not None and case.batch == 1:
        packing = {"cu_seqlens": offsets(case.lengths, case.index_dtype)}
        packing |= {"seq_idx": None} if flag(random) else {}
    call = _scan(case, flag(random), **packing)
    return call if flag(random, 0.8) else call.without_gradients()


def _draw_varlen(random):
    arguments = _draw_case(random, lengths=lengths(random)).varlen()
    arguments["return_intermediate_states"] = flag(random, 0.3)
    return _call(VARLEN, arguments, _exact_varlen)


def _draw_update(random):
    arguments = _draw_case(random, batch=random.randint(1, 5), tokens=1, state=True).update()
    if flag(random, 0.3):
        arguments["A"] = arguments["A"] * torch.linspace(0.5, 2, arguments["A"].shape[-1])
    if flag(random, 0.3):
        arguments["dt_limit"] = (1e-3, 0.1)
    if flag(random):
        arguments["state"], arguments["state_batch_indices"] = pooled(random, arguments["state"])
    return _call(UPDATE, arguments, _exact_update)


def _draw_on_chunks(operation, random):
    case = _draw_case(
        random, lengths=lengths(random), chunk_size=random.choice([16, 50, 64, 128, 256])
    )
    modes = [random.choice(["indexed", "fixed", "shared"])] * (operation is VARLEN_STATE)
    return _call(operation, operation.make(case, "cpu", *modes))


def _case(size, **changes):
    sizes = {"lengths": size.lengths, "P": max(size.head // 2, 16), "N": size.head, "z": True}
    return Case(**sizes | changes, dtype=size.dtype, seed=size.seed)


def _in_three(size):
    first = size.tokens // 3 + size.seed
    return _case(size, lengths=(first, 1, size.tokens - first - 1))


def _with_offsets(size):
    case = _in_three(size)
    return _scan(case, seq_idx=None, cu_seqlens=offsets(case.lengths))


def _with_varlen_states(size, **changes):
    def exact(cu_seqlens, return_varlen_states, state_dtype=None, **arguments):
        ends = cu_seqlens.tolist()[1:]
        states = [SCAN.reference(**rows(arguments, 0, end))[1] for end in ends]
        return *SCAN.reference(**arguments), torch.cat(states)

    case = _in_three(size)
    arguments = case.scan() | {"cu_seqlens": offsets(case.lengths), "return_varlen_states": True}
    outputs = dict.fromkeys(("out", "final_states", "varlen_states"))
    return replace(_call(SCAN, arguments | changes, exact), incoming=outputs)


def _varlen(size, **arguments):
    return _call(VARLEN, _case(size).varlen() | arguments, _exact_varlen)


def _varlen_with_picks(size):
    call = _varlen(size, intermediate_chunk_indices=size.slots(2), state_dtype=torch.float16)
    return replace(call, incoming=dict.fromkeys(("final_states", "states")))


def _varlen_with_every_state(size):
    """The last chunks are then never read, so the ids stand in for them."""
    call = _varlen(size, return_intermediate_states=True, last_chunk_indices=None)

    def function(seq_idx, last_chunk_indices, **arguments):
        return call.function(seq_idx=seq_idx, last_chunk_indices=seq_idx, **arguments)

    return replace(call, function=function)


def _update_in_a_pool(size, **changes):
    arguments = _case(size, lengths=None, batch=3, tokens=1, rates=(0.3, 0.6)).update()
    pool = torch.cat([arguments["state"], -arguments["state"][:2]])
    paged = {"state": pool, "state_batch_indices": size.slots(3)}
    return _call(UPDATE, arguments | paged | changes, _exact_update)


def _chunk_state(size, **arguments):
    return _call(CHUNK_STATE, _case(size).chunk_state() | arguments)


def _chunk_state_into(size):
    call, case = _chunk_state(size), _case(size)
    states = torch.zeros(call.arguments["dt"].shape[1], case.heads, case.P, case.N)
    return replace(
        call.changed(states=states),
        reference=lambda states, **arguments: states.copy_(call.reference(**arguments)),
        incoming={"final_states": None},
        written=("states",),
    )


def _varlen_state(size, mode):
    return _call(VARLEN_STATE, _case(size).varlen_state(mode=mode))


RECORDS = {
    "mamba_chunk_scan_combined": Record(
        _draw_scan,
        {
            "dense": lambda size: _scan(
                _case(size, batch=2, lengths=None, tokens=size.tokens, D="channel")
            ),
            "packed": lambda size: _scan(
                _case(size, batch=2, D=None, limit=(2e-3, 1.0)), False, state_dtype=torch.float32
            ),
            "offsets": _with_offsets,
            "varlen states": _with_varlen_states,
            "fp32 varlen states": partial(_with_varlen_states, state_dtype=torch.float32),
        },
    ),
    "mamba_chunk_scan_combined_varlen": Record(
        _draw_varlen,
        {
            "some states": _varlen_with_picks,
            "every state": _varlen_with_every_state,
        },
    ),
    "selective_state_update": Record(
        _draw_update,
        {"pool": _update_in_a_pool, "limits": partial(_update_in_a_pool, dt_limit=(0.2, 0.3))},
    ),
    "chunk_cumsum_fwd": Record(
        partial(_draw_on_chunks, CUMSUM),
        {"packed": lambda size: _call(CUMSUM, _case(size).cumsum())},
    ),
    "chunk_state_fwd": Record(
        partial(_draw_on_chunks, CHUNK_STATE),
        {"new states": partial(_chunk_state, states_in_fp32=False), "buffer": _chunk_state_into},
    ),
    "chunk_state_varlen": Record(
        partial(_draw_on_chunks, VARLEN_STATE),
        {mode: partial(_varlen_state, mode=mode) for mode in ("indexed", "fixed")},
    ),
}
