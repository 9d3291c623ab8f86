"""Random calls of the Mamba-2 functions."""

import math
from functools import partial

import torch

from ops.ssd import cases, reference
from ops.ssd.cases import INPUTS, LIMITS, Case
from support.calls import FLOATS, INDICES, Call, flag, length, lengths, pooled, usually


def _case(random, **fixed):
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


def scan(random):
    shape = {"lengths": lengths(random)} if flag(random) else {"tokens": length(random)}
    arguments, dout, dstates = _case(random, batch=random.randint(1, 3), **shape).training()
    arguments["return_final_states"] = flag(random)
    incoming = {"out": dout} | (
        {"final_states": dstates} if arguments["return_final_states"] else {}
    )
    incoming = incoming if flag(random, 0.8) else dict.fromkeys(incoming)
    operation = cases.SCAN
    return Call(
        operation.function, operation.reference, arguments, incoming, LIMITS, torch.bfloat16, INPUTS
    )


def _call(operation, arguments, exact=None):
    exact, incoming = exact or operation.reference, dict.fromkeys(operation.returned)
    return Call(
        operation.function,
        exact,
        arguments,
        incoming,
        LIMITS,
        torch.bfloat16,
        (),
        operation.written,
    )


def _exact_varlen(out, **arguments):
    states, y = cases.exact_varlen(out, **arguments)
    out.copy_(y)
    return states


def varlen(random):
    arguments = _case(random, lengths=lengths(random)).varlen()
    arguments["return_intermediate_states"] = flag(random, 0.3)
    return _call(cases.VARLEN, arguments, _exact_varlen)


def _exact_update(state, state_batch_indices=slice(None), **arguments):
    out, state[state_batch_indices] = reference.selective_state_update(
        state[state_batch_indices], **arguments
    )
    return out


def update(random):
    arguments = _case(random, batch=random.randint(1, 5), tokens=1, state=True).update()
    if flag(random, 0.3):
        arguments["A"] = arguments["A"] * torch.linspace(0.5, 2, arguments["A"].shape[-1])
    if flag(random):
        arguments["state"], arguments["state_batch_indices"] = pooled(random, arguments["state"])
    return _call(cases.UPDATE, arguments, _exact_update)


def _on_chunks(operation, random):
    case = _case(random, lengths=lengths(random), chunk_size=random.choice([16, 50, 64, 128, 256]))
    modes = [random.choice(["indexed", "fixed", "shared"])] * (operation is cases.VARLEN_STATE)
    return _call(operation, operation.make(case, "cpu", *modes))


DRAWS = {
    "mamba_chunk_scan_combined": scan,
    "mamba_chunk_scan_combined_varlen": varlen,
    "selective_state_update": update,
    "chunk_cumsum_fwd": partial(_on_chunks, cases.CUMSUM),
    "chunk_state_fwd": partial(_on_chunks, cases.CHUNK_STATE),
    "chunk_state_varlen": partial(_on_chunks, cases.VARLEN_STATE),
}
