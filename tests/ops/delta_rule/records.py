"""What the laws run of KDA and the gated delta rule."""

from dataclasses import replace
from functools import partial

import torch

import sennit
from ops.delta_rule import reference
from ops.delta_rule.cases import INPUTS, LIMITS, REGIMES, Case, rows
from sennit import kda_training
from sennit._cli.bench.reference import blocked_scan
from support.calls import Call
from support.draws import FLOATS, INDICES, flag, length, lengths, pooled, usually
from support.records import Record

_exact = partial(reference.kda, scan=blocked_scan)
_LIMITS = LIMITS | dict.fromkeys(("initial_state", "out", "states"), LIMITS["o"])
_call = partial(Call, limits=_LIMITS, dtype=torch.bfloat16, lowered=("q", "k", "v"))


def _chunked(case, output_final_state=True):
    arguments, do, dstate = case.make()
    arguments["output_final_state"] = output_final_state
    incoming = {"o": do, "final_state": dstate if output_final_state else None}
    function = sennit.chunk_gated_delta_rule if case.scalar_gate else sennit.chunk_kda
    return _call(function, _exact, arguments, incoming, wrt=INPUTS, varies_with=("wanted",))


def _exact_steps(ssm_state_indices=None, out=None, initial_state=None, **arguments):
    in_a_pool = ssm_state_indices is not None
    states = initial_state[ssm_state_indices] if in_a_pool else initial_state
    o, states = _exact(initial_state=states, **arguments)
    if in_a_pool:
        initial_state[ssm_state_indices], states = states, None
    return o if out is None else out.copy_(o), states


def _recurrent(case):
    function = sennit.fused_recurrent_kda
    function = sennit.fused_recurrent_gated_delta_rule if case.scalar_gate else function
    outputs = {"o": None, "final_state": None}
    # Decode sums in the order in which the state lies in memory.
    return _call(function, _exact_steps, case.make()[0], outputs, varies_with=("strides",))


def _in_a_pool(call, pool, slots):
    return replace(
        call.changed(initial_state=pool, ssm_state_indices=slots),
        function=lambda **arguments: (call.function(**arguments)[0], None),
        written=(*call.written, "initial_state"),
    )


def _explicit(case):
    given, do, dstate = replace(case, v_first=True).make()
    names = [name for name in (*INPUTS, "cu_seqlens", "scale", "lower_bound") if name in given]
    arguments = {name: given[name] for name in names} | {"do": do, "dfinal_state": dstate}

    def both_passes(do, dfinal_state, **inputs):
        *outputs, context = kda_training.recurrent_kda_training_forward(**inputs)
        return *outputs, *kda_training.recurrent_kda_training_backward(context, do, dfinal_state)

    def exact(do, dfinal_state, **inputs):
        leaves = {name: inputs[name].detach().requires_grad_() for name in INPUTS}
        outputs = _exact(**{name: x for name, x in given.items() if x is True} | inputs | leaves)
        return *outputs, *torch.autograd.grad(outputs, list(leaves.values()), (do, dfinal_state))

    incoming = dict.fromkeys(("o", "final_state", *(f"d{name}" for name in INPUTS)))
    return _call(both_passes, exact, arguments, incoming, compiles=False, lowered=())


def _draw_case(random, most, **fixed):
    sizes = random.randint(8, 256), random.randint(8, 512)
    K, V = usually(random, (128, 128), [(64, 64), (96, 192), sizes])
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


def _draw_chunked(random, *, scalar_gate):
    case = _draw_case(random, 260, scalar_gate=scalar_gate, state_dtype=random.choice(FLOATS))
    call = _chunked(case, output_final_state=flag(random, 0.7))
    return call if flag(random, 0.8) else call.without_gradients()


def _draw_recurrent(random, *, scalar_gate):
    most = random.choice([2, 2, 40])
    case = _draw_case(random, most, scalar_gate=scalar_gate, state_dtype=random.choice(FLOATS))
    call = _recurrent(case)
    if not case.state or flag(random):
        return call
    return _in_a_pool(call, *pooled(random, call.arguments["initial_state"]))


def _draw_explicit(random):
    always = dict.fromkeys(("norm", "gate", "sigmoid", "state", "v_first"), True)
    regime = random.choice([name for name, each in REGIMES.items() if each.lower_bound])
    return _explicit(_draw_case(random, 260, regime=regime, neg_eigval=False, **always))


def _case(size, packed=False, **changes):
    """A packed case of the third seed leaves half of its rows past the last offset."""
    shape = {"batch": 2, "tokens": size.tokens, "regime": "slow"}
    if packed:
        lengths = (0, 0, size.tokens // 2, 0) if size.seed == 2 else size.lengths
        shape = {"lengths": lengths, "spare": size.tokens - sum(lengths)}
    # GDN's gate parameters get one sum for each head, and several heads keep those from cancelling.
    heads = 4 if changes.get("scalar_gate") else 2
    sizes = {"heads": heads, "group": 2, "K": size.head, "V": size.head}
    return Case(**shape | sizes | changes, dtype=size.dtype, seed=size.seed)


def _with_states(size, scalar_gate):
    call = _chunked(_case(size, scalar_gate=scalar_gate))

    @torch.no_grad()
    def function(**arguments):
        return call.function(**arguments, return_intermediate_states=True)

    def exact(**arguments):
        starts = range(0, size.tokens, 64)
        states = [_exact(**rows(arguments, 0, end))[1] for end in starts[1:]]
        return *_exact(**arguments), torch.stack([arguments["initial_state"], *states], 1)

    outputs = dict.fromkeys(("o", "final_state", "states"))
    return _call(function, exact, call.arguments, outputs, no_grad=True)


def _step_in_a_pool(size, scalar_gate):
    call = _recurrent(_case(size, scalar_gate=scalar_gate, batch=3, tokens=1))
    states = call.arguments["initial_state"]
    if scalar_gate:
        call = replace(
            call.changed(out=torch.zeros_like(call.arguments["v"])), written=("out",), lowered=()
        )
    return _in_a_pool(call, torch.cat([states, -states[:2]]), size.slots(3))


def _records(rule, scalar_gate):
    case = partial(_case, scalar_gate=scalar_gate)
    chunked = {
        "dense": lambda size: _chunked(case(size, scale=0.3)),
        "packed": lambda size: _chunked(case(size, packed=True), not scalar_gate),
        "intermediate states": partial(_with_states, scalar_gate=scalar_gate),
    }
    recurrent = {
        "new state": lambda size: _recurrent(case(size, packed=scalar_gate)),
        "pool": partial(_step_in_a_pool, scalar_gate=scalar_gate),
    }
    return {
        f"chunk_{rule}": Record(partial(_draw_chunked, scalar_gate=scalar_gate), chunked),
        f"fused_recurrent_{rule}": Record(
            partial(_draw_recurrent, scalar_gate=scalar_gate), recurrent
        ),
    }


RECORDS = _records("kda", scalar_gate=False) | _records("gated_delta_rule", scalar_gate=True)
RECORDS["kda_training"] = Record(
    _draw_explicit, {"both passes": lambda size: _explicit(_case(size, packed=True))}
)
