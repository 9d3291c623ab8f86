"""A drawn call, and the choices that every family's draws share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from support.checks import with_gradients

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
INDICES = [torch.int32, torch.int64]


@dataclass(frozen=True)
class Call:
    """`reference` takes the same arguments in float64, and also overwrites those in `written`."""

    function: Callable
    reference: Callable
    arguments: dict
    incoming: dict  # each output's name, and its gradient or None
    limits: dict
    dtype: torch.dtype  # whose rounding the limits allow for
    wrt: tuple = ()
    written: tuple = ()
    dense_rows: tuple = field(default=(), kw_only=True)  # arguments that need a last stride of 1

    def results(self, function, arguments, incoming):
        """Unused slots hold NaN, which becomes a number here so that it can be compared."""
        results = with_gradients(function, arguments, incoming, self.wrt)
        return results | {name: arguments[name].nan_to_num(7.0) for name in self.written}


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
