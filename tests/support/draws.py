"""The choices that every operation's draws share."""

import torch

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
INDICES = [torch.int32, torch.int64]


def flag(random, chance=0.5):
    return random.random() < chance


def usually(random, usual, others):
    """Most draws should reach the tuned kernels, which take only the usual value."""
    return usual if flag(random, 0.8) else random.choice(others)


def length(random, least=1, most=300):
    """Often at the edge of a chunk or a tile."""
    edge = random.choice([0, 16, 64, 128, 192, 256]) + random.randint(-1, 2)
    return min(max(edge, least), most) if flag(random) else random.randint(least, most)


def lengths(random, most=140):
    """Of packed sequences, some of them empty."""
    drawn = [length(random, 0, most) for _ in range(random.randint(0, 4))]
    drawn.insert(random.randint(0, len(drawn)), length(random, 1, most))
    return tuple(drawn)


def pooled(random, states):
    """A pool that holds `states` in random slots, and their indices."""
    slots = random.sample(range(len(states) + 2), len(states))
    pool = states.new_full((len(states) + 2, *states.shape[1:]), torch.nan)
    pool[slots] = states
    return pool, torch.tensor(slots, dtype=random.choice(INDICES))


def channels(random):
    return usually(random, 8 * random.randint(1, 80), range(1, 200))


def normal(device, dtype, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)


def other_parameters(random, call):
    """The call, at times without its bias or with an fp32 weight."""
    call = call.changed(bias=None) if flag(random) else call
    return call.changed(weight=call.arguments["weight"].float()) if flag(random) else call
