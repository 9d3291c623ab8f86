"""What the laws run of the engines' calls. Slot 0 is the null slot, as in vLLM."""

from dataclasses import dataclass, field, replace
from random import Random

import torch

import sennit
from ops.delta_rule import cases as delta
from ops.serving import reference
from ops.ssd import cases as ssd
from sennit import serving
from support.calls import ROUNDED_ONCE, Call
from support.checks import offsets
from support.draws import FLOATS, INDICES, channels, flag, lengths, normal, usually
from support.records import Record


@dataclass(frozen=True)
class Batch:
    """An engine's sequences. Shapes follow from the fields, and only values from `seed`."""

    lengths: tuple[int, ...]
    seed: int
    columns: int = 1
    spare: int = 0
    packed: bool = True
    padded: bool = True  # whether one sequence is padding, and one column of another
    dtype: torch.dtype = torch.bfloat16
    pool_dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int32
    sizes: dict = field(default_factory=dict)

    @property
    def count(self):
        return len(self.lengths)

    @property
    def offsets(self):
        return offsets(self.lengths, self.index_dtype) if self.packed else None

    def numbers(self, choices):
        values = Random(self.seed).choices(choices, k=self.count)
        return torch.tensor(values, dtype=self.index_dtype)

    def counts(self):
        return self.numbers(range(1, self.columns + 1))

    def slots(self):
        random, size = Random(self.seed), self.count * self.columns
        slots = torch.tensor(random.sample(range(1, size + 2), size), dtype=self.index_dtype)
        slots = slots.view(self.count, self.columns)
        if self.padded and self.count > 2:
            slots[self.seed % self.count] = -(self.seed % 2)
            slots[(self.seed + 1) % self.count, 1:2] = 0
        return slots

    def pool(self, *shape, entries=None):
        entries = entries or self.count * self.columns + 2
        return normal("cpu", self.pool_dtype, self.seed + 1)(entries, *shape)

    def delta_rule(self, **changes):
        """The arguments, on a pool."""
        shape = {"lengths": self.lengths, "spare": self.spare}
        shape = shape if self.packed else {"batch": self.count, "tokens": self.lengths[0]}
        fixed = {"heads": 1, "group": 2, "regime": "slow", "dtype": self.dtype, "seed": self.seed}
        case = delta.Case(**shape | fixed | {"v_first": True} | self.sizes | changes)
        arguments = case.make()[0]
        arguments.pop("output_final_state", None)
        pool = self.pool(*arguments["initial_state"].shape[1:])
        return arguments | {"initial_state": pool, "cu_seqlens": self.offsets, "null_block_id": 0}

    def mamba(self, **shape):
        return ssd.Case(**shape | self.sizes, dtype=self.dtype, seed=self.seed)


def _call(function, exact, arguments, written, limits, **more):
    """A pool has its call's limit for outputs, since both come from the same rounded inputs."""
    limits = limits | dict.fromkeys(written, limits["out"])
    return Call(
        function, exact, arguments, {"out": None}, limits, torch.bfloat16, written=written, **more
    )


def _delta_call(name, exact, arguments, **more):
    def function(**arguments):
        return getattr(sennit, name)(**arguments)[0]

    pools = ("initial_state", "intermediate_states_buffer", "checkpoint_state")
    written = tuple(pool for pool in pools if pool in arguments)
    limits = {"out": delta.LIMITS["o"]}
    return _call(function, exact, arguments, written, limits, lowered=tuple("qkv"), op=name, **more)


def delta_steps(batch, form, scalar_gate=True):
    """The form is "plain", "vLLM" or "SGLang"."""
    arguments = batch.delta_rule(scalar_gate=scalar_gate)
    arguments["ssm_state_indices"] = (
        batch.slots() if form == "vLLM" else batch.slots()[:, 0].clone()
    )
    if form == "vLLM":
        arguments["num_accepted_tokens"] = batch.counts()
    if form == "SGLang":
        state = arguments["initial_state"].shape[1:]
        arguments |= {
            "intermediate_states_buffer": batch.pool(
                batch.columns, *state, entries=batch.count + 1
            ),
            "intermediate_state_indices": (torch.arange(batch.count) + batch.seed) % batch.count,
            "disable_state_update": batch.seed % 4 == 3,
        }
    name = "fused_recurrent_gated_delta_rule" if scalar_gate else "fused_recurrent_kda"
    return _delta_call(name, reference.delta_steps, arguments, varies_with=("strides",))


def delta_prefill(batch, scalar_gate=True, checkpoints=True):
    arguments = batch.delta_rule(scalar_gate=scalar_gate)
    arguments |= {"ssm_state_indices": batch.slots()[:, 0].clone()}
    arguments |= {"has_initial_state": batch.numbers((0, 1, 1)).bool()}
    if checkpoints:
        state = arguments["initial_state"].shape[1:]
        arguments["checkpoint_offsets"] = (torch.tensor(batch.lengths) - 1) // 64 * 64
        arguments["checkpoint_state"] = batch.pool(*state, entries=batch.count)
    name = "chunk_gated_delta_rule" if scalar_gate else "chunk_kda"
    return _delta_call(name, reference.delta_prefill, arguments)


def _conv_call(function, exact, batch, x, pool, written=(), lowered=(), **arguments):
    dim, width = batch.sizes["dim"], batch.sizes.get("width", 4)
    draw = normal("cpu", batch.dtype, batch.seed + 2)
    states = batch.pool(width - 2 + batch.columns, dim).mT
    states = states.contiguous() if batch.sizes.get("columns_last") else states
    arguments = {"x": x, "weight": draw(dim, width), "bias": draw(dim), pool: states} | arguments
    limits = {"out": max(ROUNDED_ONCE[batch.dtype], ROUNDED_ONCE[batch.pool_dtype])}
    more = {"op": function.__name__, "lowered": lowered}
    return _call(function, exact, arguments, (pool, *written), limits, **more)


def conv_step(batch, drafts=True, in_place=True):
    draw, dim = normal("cpu", batch.dtype, batch.seed), batch.sizes["dim"]
    x = draw(sum(batch.lengths) + batch.spare, dim)
    x = x if batch.packed else draw(batch.count, batch.lengths[0], dim).mT.squeeze(2)
    arguments = {"conv_state_indices": batch.slots()[:, 0].clone(), "activation": "silu"}
    arguments |= {"query_start_loc": batch.offsets} | ({} if in_place else {"out": x * 0})
    arguments |= {"num_accepted_tokens": batch.counts() if drafts else None}
    where = x, "conv_state", ("x" if in_place else "out",)
    return _conv_call(serving.causal_conv1d_update, reference.conv_step, batch, *where, **arguments)


def conv_prefill(batch):
    x = normal("cpu", batch.dtype, batch.seed)(sum(batch.lengths) + batch.spare, batch.sizes["dim"])
    arguments = {"query_start_loc": batch.offsets, "cache_indices": batch.slots()[:, 0].clone()}
    arguments |= {"has_initial_state": batch.numbers((0, 1, 1)).bool(), "lowered": ("x",)}
    functions = serving.causal_conv1d_fn, reference.conv_prefill
    return _conv_call(*functions, batch, x.T, "conv_states", **arguments)


def _conv_with_null(batch):
    """With L = W - 1 the convolution's two steps agree."""
    call = conv_step(replace(batch, packed=False), drafts=False, in_place=False)
    arguments = {n: x for n, x in call.arguments.items() if x is not None and n != "out"}
    return replace(
        call,
        function=sennit.causal_conv1d_update,
        reference=lambda x, **rest: reference.conv_step(x.clone(), **rest),
        arguments=arguments | {"null_block_id": 0},
        written=("conv_state",),
        lowered=("x",),
    )


def _ssd_call(function, exact, arguments, written):
    arguments = {"x": arguments["x"]} | arguments
    more = {"lowered": ("x", "B", "C", "z"), "varies_with": ("strides",), "op": function.__name__}
    return _call(function, exact, arguments, written, {"out": ssd.LIMITS["out"]}, **more)


def ssd_steps(batch, form):
    """The form is "plain", "drafts" or "moved"."""
    rows = sum(batch.lengths) + batch.spare if batch.packed else batch.count
    arguments = batch.mamba(batch=rows, tokens=1, state=True, rates=(0.3, 0.6)).update()
    arguments = {"D": None, "dt_bias": None} | arguments
    arguments.pop("dt_limit", None)
    arguments |= {"state": batch.pool(*arguments["state"].shape[1:]), "cu_seqlens": batch.offsets}
    slots = batch.slots()
    arguments["state_batch_indices"] = slots if form == "drafts" else slots[:, 0].clone()
    if form == "drafts":
        arguments["num_accepted_tokens"] = batch.counts()
    if form == "moved":
        arguments["dst_state_batch_indices"] = slots[:, -1].clone()
    return _ssd_call(serving.selective_state_update, reference.ssd_steps, arguments, ("state",))


def ssd_prefill(batch):
    case = batch.mamba(lengths=batch.lengths)
    arguments = case.varlen() | {"cu_seqlens": batch.offsets}
    arguments["final_states_out"] = batch.pool(case.heads, case.P, case.N)
    arguments["final_state_indices"] = batch.slots()[:, 0].clone()
    functions = serving.mamba_chunk_scan_combined_varlen, reference.ssd_prefill
    return _ssd_call(*functions, arguments, ("out", "final_states_out"))


def _drawn(random, sizes, *, prompts=False, packed=None):
    columns, packed = random.randint(1, 6), flag(random, 0.7) if packed is None else packed
    steps = [random.randint(0, columns) for _ in range(random.randint(0, 5))] + [columns]
    drawn = lengths(random) if prompts else tuple(steps)
    return Batch(
        drawn if packed else (max(drawn),) * len(drawn),
        random.randrange(1000),
        1 if prompts else columns,
        spare=random.choice([0, 0, 3]),
        packed=packed,
        dtype=usually(random, torch.bfloat16, FLOATS),
        pool_dtype=random.choice(FLOATS),
        index_dtype=random.choice(INDICES),
        sizes=sizes,
    )


def _delta_sizes(random):
    K, V = random.choice(
        [(128, 128), (64, 64), (8 * random.randint(1, 32), 8 * random.randint(1, 9))]
    )
    return {"K": K, "V": V, "v_first": flag(random, 0.7)}


def _conv_sizes(random):
    width = usually(random, 4, (2, 3))
    return {"dim": channels(random), "width": width, "columns_last": flag(random, 0.3)}


def _ssd_sizes(random):
    P, N = random.choice([(64, 128), (16, 64), (random.randint(1, 70), random.randint(1, 256))])
    return {"heads": 4, "groups": 2, "P": P, "N": N, "z": flag(random)}


def _draw_delta_steps(random):
    batch = _drawn(random, _delta_sizes(random))
    return delta_steps(batch, random.choice(["plain", "vLLM", "vLLM", "SGLang"]), flag(random))


def _draw_delta_prefill(random):
    batch = _drawn(random, _delta_sizes(random), prompts=True)
    return delta_prefill(batch, flag(random), flag(random))


def _drawn_conv(random, **options):
    """Half of these have the dtypes and widths of real models, which have kernels of their own."""
    batch = _drawn(random, _conv_sizes(random), **options)
    sizes = batch.sizes | {"dim": random.choice([256, 1280]), "width": 4}
    usual = {"dtype": torch.bfloat16, "pool_dtype": torch.bfloat16, "index_dtype": torch.int32}
    return replace(batch, sizes=sizes, **usual) if flag(random) else batch


def _draw_conv_step(random):
    batch = _drawn_conv(random)
    batch = replace(batch, pool_dtype=usually(random, batch.dtype, FLOATS))
    return conv_step(batch, flag(random), flag(random))


def _draw_conv_prefill(random):
    batch = _drawn_conv(random, prompts=True, packed=True)
    return conv_prefill(replace(batch, pool_dtype=usually(random, batch.dtype, FLOATS)))


def _draw_ssd_steps(random):
    batch = _drawn(random, _ssd_sizes(random))
    return ssd_steps(batch, random.choice(["plain", "drafts", "drafts", "moved"]))


def _draw_ssd_prefill(random):
    return ssd_prefill(_drawn(random, _ssd_sizes(random), prompts=True, packed=True))


def _step(size, *, drafts=True, **sizes):
    steps = ((3, 0, 1, 2), (1, 3, 2, 0), (0, 2, 0, 3))[size.seed % 3] if drafts else (1, 1, 1)
    shape = (
        {"columns": 3, "spare": max(size.tokens, 6) - sum(steps)} if drafts else {"packed": False}
    )
    return Batch(steps, size.seed, **shape, dtype=size.dtype, sizes=sizes)


def _prompts(size, **sizes):
    """The long one comes after the one that is padding."""
    short = min(size.tokens // 3, 2)
    lengths = [short, size.tokens - 2 * short, 0, short]
    turned = lengths[-size.seed % 4 :] + lengths[: -size.seed % 4]
    return Batch(tuple(turned), size.seed, dtype=size.dtype, sizes=sizes)


def _heads(size):
    return {"K": size.head, "V": size.head}


def _narrow(batch):
    return replace(batch, pool_dtype=batch.dtype)


def _mamba(size):
    return {"P": max(size.head // 2, 16), "N": size.head}


RECORDS = {
    "delta rule drafts": Record(
        _draw_delta_steps,
        {
            "null slot": lambda size: delta_steps(
                _step(size, drafts=False, **_heads(size)), "plain"
            ),
            "vLLM": lambda size: delta_steps(_step(size, **_heads(size)), "vLLM"),
            "SGLang": lambda size: delta_steps(_step(size, **_heads(size)), "SGLang", False),
        },
    ),
    "delta rule prefill": Record(
        _draw_delta_prefill, {"checkpoints": lambda s: delta_prefill(_prompts(s, **_heads(s)))}
    ),
    "serving.causal_conv1d_fn": Record(
        _draw_conv_prefill, {"pool": lambda size: conv_prefill(_narrow(_prompts(size, dim=72)))}
    ),
    "serving.causal_conv1d_update": Record(
        _draw_conv_step,
        {
            "drafts": lambda size: conv_step(_narrow(_step(size, dim=72))),
            "into a buffer": lambda size: conv_step(_step(size, dim=72), False, in_place=False),
            "null slot": lambda size: _conv_with_null(_step(size, drafts=False, dim=72)),
        },
    ),
    "serving.selective_state_update": Record(
        _draw_ssd_steps,
        {
            "null slot": lambda size: ssd_steps(_step(size, drafts=False, **_mamba(size)), "plain"),
            "drafts": lambda size: ssd_steps(_step(size, **_mamba(size)), "drafts"),
        },
    ),
    "serving.mamba_chunk_scan_combined_varlen": Record(
        _draw_ssd_prefill, {"pool": lambda size: ssd_prefill(_prompts(size, **_mamba(size)))}
    ),
}
# Their references are slow, and the kernels under most of them get many draws of their own.
RECORDS = {name: record._replace(gpu_draws=30) for name, record in RECORDS.items()}
