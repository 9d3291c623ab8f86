"""Damages a checkpoint in seeded ways, loads it each time, and prints how many loaded and how many
were refused. It caps its own memory and time, so it runs as a process of its own:

    python tests/models/mutations.py FOLDER COUNT
"""

import json
import random
import resource
import signal
import sys
from pathlib import Path

from sennit import _native

SPARE_BYTES = 256 * 2**20
CASE_SECONDS = 20
VALUES = [
    *(None, True, "", "..", "BF16", "F4", "full_attention", "\0", "\ud800", [], {}, [[]], [0, 0]),
    *(0, 1, -1, 2, 8, 0.5, 1e-50, 1e308, 2**16, 2**24, 2**31, 2**32, 2**63, 2**64 - 1, 10**30),
    [2**32] * 3,
    [1] * 1000,
]


def slots(node):
    """Every (container, key) in a JSON value."""
    for key in list(node if isinstance(node, dict) else range(len(node))):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def with_value_changed(rng, text):
    root = json.loads(text)
    places = list(slots(root))
    (node, key), (other, other_key) = rng.choices(places, k=2)
    way = rng.randrange(5)
    if way == 0:
        del node[key]
    elif way == 1:
        node[key] = json.loads(json.dumps(other[other_key]))
    elif way == 2 and isinstance(node[key], int):
        node[key] += rng.choice([-1, 1, 8, node[key]])
    else:
        node[key] = rng.choice(VALUES)
    return json.dumps(root).encode()


def mutated(rng, name, data):
    end = len(data) if name.endswith(".json") else 8 + int.from_bytes(data[:8], "little")
    at, way = rng.randrange(rng.choice([8, end, end])), rng.randrange(8)
    if way == 0:
        return data[: rng.choice([at, rng.randrange(len(data))])]
    if way == 1:
        return data[:at] + rng.randbytes(rng.randrange(4)) + data[at + rng.randrange(4) :]
    if name.endswith(".json"):
        return with_value_changed(rng, data)
    header = with_value_changed(rng, data[8:end])
    return len(header).to_bytes(8, "little") + header + data[end:]


def runs(folder):
    """Anything but a refusal that names a file is a failure: a panic is a RuntimeError."""
    try:
        model = _native.Model(folder, None, None, False)
    except (ValueError, NotImplementedError) as error:
        if not str(error).startswith(str(folder)) or len(str(error)) > 1000:
            raise
        return False
    model.sequence(2, None).feed([0, 0], None)
    return True


def main(folder, count):
    assert runs(folder)  # this also starts the threads, whose stacks count as memory
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    cap = pages * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    paths, loaded = sorted(folder.iterdir()) + [folder / "config.json"] * 3, 0
    for seed in range(count):
        rng = random.Random(seed)
        path = rng.choice(paths)
        original = path.read_bytes()
        path.write_bytes(mutated(rng, path.name, original))
        print(f"seed {seed}: {path.name}", file=sys.stderr)
        signal.alarm(CASE_SECONDS)  # with no handler, it ends the process even inside Rust
        loaded += runs(folder)
        path.write_bytes(original)
    print(loaded, count - loaded)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
