"""Random calls of KDA and the gated delta rule."""

from functools import partial

import torch

import sennit
from ops.delta_rule import reference
from ops.delta_rule.cases import INPUTS, LIMITS, REGIMES, Case
from sennit import kda_training
from sennit._cli.bench.reference import blocked_scan
from support.calls import FLOATS, INDICES, Call, flag, length, lengths, pooled, usually

_exact = partial(reference.kda, scan=blocked_scan)


def _case(random, most, **fixed):
    sizes = range(8, 257, 8)
    K, V = usually(random, (128, 128), [(64, 64), (96, 192), tuple(random.choices(sizes, k=2))])
    packed = {"lengths": lengths(random, most // 2), "spare": random.choice([0, 0, 5])}
    dense = {"batch": random.randint(1, 3), "tokens": length(random, 1, most)}
    heads, group = random.choice([(1, 1), (3, 1), (4, 1), (2, 2), (1, 3), (1, 4)])
    drawn = {
        "regime": random.choice(list(REGIMES)),
        "scale": random.choice([None, None, 0.3]),
        "dtype": usually(random, torch.bfloat16, FLOATS),
        "g_dtype": usually(random, random.choice([None, torch.float32]), FLOATS),
        "index_dtype": random.choice(INDICES),
        "seed": random.randrange(1000),
    }
    drawn |= {f"{name}_dtype": random.choice(FLOATS) for name in ("beta", "parameter")}
    drawn |= {name: flag(random, 0.7) for name in ("norm", "gate", "sigmoid", "state")}
    drawn |= {name: flag(random, 0.3) for name in ("neg_eigval", "v_first")}
    drawn |= packed if flag(random) else dense
    return Case(heads=heads, group=group, K=K, V=V, **drawn | fixed)


def chunked(random, *, scalar_gate):
    case = _case(random, 260, scalar_gate=scalar_gate, state_dtype=random.choice(FLOATS))
    arguments, do, dstate = case.make()
    arguments["output_final_state"] = flag(random, 0.7)
    trains = flag(random, 0.8)
    incoming = {"o": do if trains else None}
    incoming["final_state"] = dstate if trains and arguments["output_final_state"] else None
    function = sennit.chunk_gated_delta_rule if scalar_gate else sennit.chunk_kda
    return Call(function, _exact, arguments, incoming, LIMITS, torch.bfloat16, INPUTS)


def _exact_in_a_pool(initial_state, ssm_state_indices, **arguments):
    o, states = _exact(initial_state=initial_state[ssm_state_indices], **arguments)
    initial_state[ssm_state_indices] = states
    return o, None


def recurrent(random, *, scalar_gate):
    most = random.choice([2, 2, 40])
    case = _case(random, most, scalar_gate=scalar_gate, state_dtype=random.choice(FLOATS))
    arguments, incoming = case.make()[0], {"o": None, "final_state": None}
    function = sennit.fused_recurrent_kda
    function = sennit.fused_recurrent_gated_delta_rule if scalar_gate else function
    if not case.state or flag(random):
        return Call(function, _exact, arguments, incoming, LIMITS, torch.bfloat16)

    def in_a_pool(**arguments):
        return function(**arguments)[0], None

    pool, slots = pooled(random, arguments["initial_state"])
    arguments |= {"initial_state": pool, "ssm_state_indices": slots}
    limits, written = LIMITS | {"initial_state": LIMITS["final_state"]}, ("initial_state",)
    return Call(
        in_a_pool, _exact_in_a_pool, arguments, incoming, limits, torch.bfloat16, (), written
    )


def explicit(random):
    always = dict.fromkeys(("norm", "gate", "sigmoid", "state", "v_first"), True)
    regime = random.choice([name for name, each in REGIMES.items() if each.lower_bound])
    given, do, dstate = _case(random, 260, regime=regime, neg_eigval=False, **always).make()
    names = {*INPUTS, "cu_seqlens", "scale", "lower_bound"} & given.keys()
    arguments = {name: given[name] for name in sorted(names)} | {"do": do, "dfinal_state": dstate}

    def both_passes(do, dfinal_state, **inputs):
        *outputs, context = kda_training.recurrent_kda_training_forward(**inputs)
        return *outputs, *kda_training.recurrent_kda_training_backward(context, do, dfinal_state)

    def exact(do, dfinal_state, **inputs):
        leaves = {name: inputs[name].requires_grad_() for name in INPUTS}
        outputs = _exact(**{name: x for name, x in given.items() if x is True} | inputs)
        return *outputs, *torch.autograd.grad(outputs, list(leaves.values()), (do, dfinal_state))

    incoming = dict.fromkeys(("o", "final_state", *(f"d{name}" for name in INPUTS)))
    return Call(both_passes, exact, arguments, incoming, LIMITS, torch.bfloat16)


DRAWS = {
    "chunk_kda": partial(chunked, scalar_gate=False),
    "chunk_gated_delta_rule": partial(chunked, scalar_gate=True),
    "fused_recurrent_kda": partial(recurrent, scalar_gate=False),
    "fused_recurrent_gated_delta_rule": partial(recurrent, scalar_gate=True),
    "kda_training": explicit,
}
