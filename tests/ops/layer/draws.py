"""Random calls of the convolution and the norm."""

import torch

import sennit
from ops.layer import cases, reference
from ops.layer.cases import LIMITS
from support.calls import FLOATS, INDICES, Call, flag, length, lengths, pooled, usually

_RESULTS = "out", "final_states", "conv_state", "dx", "dweight", "dbias", "dinitial_states", "dz"


def _channels(random):
    return usually(random, 8 * random.randint(1, 80), range(1, 200))


def _call(random, made, dtype):
    arguments = made.arguments | ({"bias": None} if flag(random) else {})
    if flag(random):
        arguments["weight"] = arguments["weight"].float()
    limits = dict.fromkeys(_RESULTS, LIMITS[dtype])
    return Call(made.function, made.reference, arguments, made.incoming, limits, dtype, made.wrt)


def conv(random):
    dtype, options = random.choice(FLOATS), {"activation": random.choice([None, "silu"])}
    batch, tokens = random.randint(1, 3), length(random)
    if flag(random):
        options["seq_idx"] = cases.ids(*lengths(random), dtype=random.choice(INDICES))
        batch, tokens = options["seq_idx"].shape
    elif flag(random):
        options |= {"initial_states": None, "return_final_states": flag(random)}
    sizes = batch, tokens, _channels(random), random.randint(2, 4)
    return _call(random, cases.conv(*sizes, dtype=dtype, **options), dtype)


def norm(random):
    dtype, groups, size = random.choice(FLOATS), random.randint(1, 4), _channels(random)
    options = {"group_size": None if groups == 1 else size, "norm_before_gate": flag(random)}
    options |= {"z": None} if flag(random, 0.3) else {}
    rows = [random.randint(1, 3)] * random.randint(0, 2) + [length(random, 1, 70)]
    return _call(random, cases.norm(*rows, groups * size, dtype=dtype, **options), dtype)


def _exact_update(x, conv_state, weight, bias, activation, cache_seqlens=None, **paging):
    tokens, outputs, size = x.view(*x.shape[:2], -1), [], conv_state.shape[2]
    for row, new in enumerate(tokens):
        state = conv_state[paging["conv_state_indices"][row] if paging else row]
        oldest = 0 if cache_seqlens is None else int(cache_seqlens[row])
        seen = torch.cat([state.roll(-oldest, 1), new], 1)
        outputs.append(reference.conv(seen[None], weight, bias, activation=activation)[..., size:])
        turn = 0 if cache_seqlens is None else oldest + new.shape[1]
        state.copy_(seen[:, -size:].roll(turn, 1))
    return torch.cat(outputs).view(x.shape)


def conv_update(random):
    dtype = random.choice(FLOATS)
    batch, dim, width = random.randint(1, 5), _channels(random), random.randint(2, 4)
    draw, tokens = cases.normal("cpu", dtype), usually(random, (), [(1,), (2,), (9,)])
    arguments = {
        "x": draw(batch, dim, *tokens),
        "conv_state": draw(batch, dim, width - 1 + random.choice([0, 1, 6])),
        "weight": draw(dim, width),
        "bias": draw(dim) if flag(random) else None,
        "activation": random.choice([None, "silu"]),
    }
    if flag(random, 0.3):
        counts = [random.randrange(50) for _ in range(batch)]
        arguments["cache_seqlens"] = torch.tensor(counts, dtype=random.choice(INDICES))
    if flag(random):
        pool, arguments["conv_state_indices"] = pooled(random, arguments["conv_state"])
        arguments["conv_state"] = pool
    function, limits = sennit.causal_conv1d_update, dict.fromkeys(_RESULTS, LIMITS[dtype])
    return Call(
        function, _exact_update, arguments, {"out": None}, limits, dtype, (), ("conv_state",)
    )


DRAWS = {"causal_conv1d_fn": conv, "causal_conv1d_update": conv_update, "rmsnorm_fn": norm}
