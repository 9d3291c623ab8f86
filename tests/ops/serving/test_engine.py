"""Plays an engine on vLLM's conventions. On a GPU each pass is the replay of one of two graphs."""

from dataclasses import dataclass, field
from random import Random

import torch
from torch.nn.functional import conv1d, pad, silu

import sennit
from ops.delta_rule.reference import kda
from ops.ssd import reference as ssd
from sennit import serving
from sennit._cli.bench.reference import blocked_scan, relative_error
from support.checks import captured, offsets

ROWS, COLUMNS, BLOCKS, PROMPT_TOKENS = 3, 4, 4, 200
HEADS, SIZE, WIDTH = 2, 128, 4
DIM = HEADS * SIZE
RULE = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "state_v_first": True}
WEIGHT = torch.randn(DIM, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
A = torch.tensor([-0.02, -0.05])


def tokens(count):
    """A token is a row of numbers, of which each mixer takes its inputs."""
    return torch.randn(count, 5, HEADS, SIZE).bfloat16()


def delta_inputs(x, scalar_gate):
    q, k, v, g, rest = x[None].unbind(2)
    g = -0.02 * g.abs()
    return {"q": q, "k": k, "v": v, "g": g[..., 0] if scalar_gate else g, "beta": rest[..., 0]}


def mamba_inputs(x):
    return {"x": x[:, 2, :, :64], "dt": x[:, 4, :, 1], "B": x[:, 0, :1], "C": x[:, 1, :1]}


def alone(x):
    """Each mixer's outputs for one whole sequence, in float64."""
    rules = [{n: each.double() for n, each in delta_inputs(x, g).items()} for g in (False, True)]
    mamba = {name: each.double()[None] for name, each in mamba_inputs(x).items()}
    channels = pad(x[:, 0].double().flatten(1).T, (WIDTH - 1, 0))
    options = {"A": A.double(), "chunk_size": 64, "dt_softplus": True, "scan": ssd.blocked}
    return [
        silu(conv1d(channels, WEIGHT.double()[:, None], groups=DIM)).T,
        *(kda(**inputs, **RULE, scan=blocked_scan)[0][0] for inputs in rules),
        ssd.mamba_chunk_scan_combined(**mamba, **options)[0],
    ]


@dataclass
class Request:
    tokens: torch.Tensor
    prompt: int
    slots: list = field(default_factory=list)
    done: int = 0
    accepted: int = 1
    outputs: list = field(default_factory=list)


class Engine:
    def __init__(self, device):
        def pool(*shape, dtype=torch.float32):
            """Cut out of wider pages, and full of what an earlier owner might have left."""
            size = torch.Size(shape).numel()
            pages = torch.full((1 + BLOCKS * COLUMNS, size + 64), torch.nan, dtype=dtype)
            return pages.to(device)[:, :size].view(-1, *shape)

        history = pool(WIDTH - 2 + COLUMNS, DIM, dtype=torch.bfloat16).mT
        self.pools = [history, *(pool(HEADS, rows, SIZE) for rows in (SIZE, SIZE, 64))]
        self.weight, self.A = WEIGHT.to(device), A.to(device)
        self.x = tokens(PROMPT_TOKENS).to(device)
        integers = {"dtype": torch.int32, "device": device}
        self.offsets, self.counts = torch.zeros(ROWS + 1, **integers), torch.ones(ROWS, **integers)
        self.slots, self.rows = (
            torch.zeros(ROWS, COLUMNS, **integers),
            torch.arange(ROWS, **integers),
        )
        self.resumed = torch.zeros(ROWS, dtype=torch.bool, device=device)
        self.passes = {"prefill": self.prefill, "step": self.step}
        if device == "cuda":
            self.passes = {name: replaying(*captured(run)) for name, run in self.passes.items()}

    def delta_rules(self, functions, x, **indices):
        return [
            function(**delta_inputs(x, scalar_gate), initial_state=pool, **indices, **RULE)[0][0]
            for function, scalar_gate, pool in zip(functions, (0, 1), self.pools[1:3], strict=True)
        ]

    def prefill(self):
        slots, offsets, mamba = self.slots[:, 0], self.offsets, mamba_inputs(self.x)
        x, pool = self.x[:, 0].flatten(1).T, self.pools[0]
        conv = serving.causal_conv1d_fn(x, self.weight, None, pool, offsets, slots, self.resumed)
        rules = self.delta_rules(
            (sennit.chunk_kda, sennit.chunk_gated_delta_rule),
            self.x,
            cu_seqlens=offsets,
            ssm_state_indices=slots,
            has_initial_state=self.resumed,
            null_block_id=0,
        )
        out, pool = torch.empty_like(mamba["x"]), self.pools[3]
        serving.mamba_chunk_scan_combined_varlen(
            **mamba,
            **dict.fromkeys(("cu_seqlens", "cu_chunk_seqlens"), offsets),
            **dict.fromkeys(("last_chunk_indices", "seq_idx"), self.rows),
            A=self.A,
            chunk_size=256,
            out=out,
            initial_states=pool[slots].where(self.resumed[:, None, None, None], 0),
            dt_softplus=True,
            final_states_out=pool,
            final_state_indices=slots,
        )
        return [conv.T, *rules, out]

    def step(self):
        x, drafts = self.x[: ROWS * COLUMNS], {"num_accepted_tokens": self.counts}
        conv = serving.causal_conv1d_update(
            *(x[:, 0].flatten(1).clone(), self.pools[0], self.weight, None, "silu"),
            conv_state_indices=self.slots[:, 0],
            query_start_loc=self.offsets,
            **drafts,
        )
        drafts |= {"cu_seqlens": self.offsets, "null_block_id": 0}
        functions = sennit.fused_recurrent_kda, sennit.fused_recurrent_gated_delta_rule
        rules = self.delta_rules(functions, x, ssm_state_indices=self.slots, **drafts)
        mamba = mamba_inputs(x)
        out = serving.selective_state_update(
            self.pools[3],
            **mamba | {"dt": mamba["dt"][..., None].expand_as(mamba["x"])},
            **{"A": self.A[:, None, None].expand(HEADS, 64, SIZE), "D": None, "dt_bias": None},
            dt_softplus=True,
            state_batch_indices=self.slots,
            **drafts,
        )
        return [conv, *rules, out]

    def run(self, name, requests, pieces, random):
        """Returns each request's outputs. The rows that are left over are empty, or padding."""
        filler = [tokens(random.randint(0, 1)) for _ in range(ROWS - len(requests))]
        rows = [*zip(requests, pieces, strict=True), *((None, x) for x in filler)]
        random.shuffle(rows)
        bounds = offsets(len(x) for _, x in rows)
        self.x[: bounds[-1]] = torch.cat([x for _, x in rows])
        self.offsets.copy_(bounds)
        self.slots.copy_(torch.tensor([r.slots if r else [0] * COLUMNS for r, _ in rows]))
        self.counts.copy_(torch.tensor([r.accepted if r else 0 for r, _ in rows]))
        self.resumed.copy_(torch.tensor([bool(r and r.done) for r, _ in rows]))

        before = [pool.clone() for pool in self.pools]
        outputs = [y.cpu() for y in self.passes[name]()]
        used = {s for r, x in rows if r for s in r.slots[: len(x) if name == "step" else 1]}
        others = [slot for slot in range(len(before[0])) if slot not in used]
        for old, new in zip(before, self.pools, strict=True):
            assert torch.equal(*(x[others].contiguous().view(torch.uint8) for x in (old, new)))
        own = {
            id(r): [y[bounds[n] : bounds[n + 1]] for y in outputs] for n, (r, _) in enumerate(rows)
        }
        assert not any(
            y.any() for y in [*own.get(id(None), ()), *(y[bounds[-1] :] for y in outputs)]
        )
        return [own[id(request)] for request in requests]


def replaying(graph, results):
    return lambda: (graph.replay(), results)[1]


def test_each_sequence_equals_a_run_alone_and_no_other_slot_changes(route):
    torch.manual_seed(0)
    random, engine = Random(0), Engine(route.device)
    waiting = [Request(tokens(prompt + 12), prompt) for prompt in (1, 130, 2, 70, 64, 9)]
    every, running, free = list(waiting), [], list(range(1, 1 + BLOCKS * COLUMNS))
    while waiting or running:
        if waiting and len(running) < ROWS:
            random.shuffle(free)
            running.append(waiting.pop())
            running[-1].slots = [free.pop() for _ in range(COLUMNS)]

        reading = [r for r in running if r.done < r.prompt]
        pieces = [r.tokens[: r.prompt][r.done :][: random.choice([1, 2, 40, 66])] for r in reading]
        for r, outputs in zip(reading, engine.run("prefill", reading, pieces, random), strict=True):
            r.outputs.append(outputs)
            r.done += len(outputs[0])

        writing, pieces, standing = [r for r in running if r.done >= r.prompt], [], []
        for r in writing:
            right = r.tokens[r.done :][: random.randint(1, COLUMNS)]
            pieces.append(torch.cat([right, tokens(random.randint(0, COLUMNS - len(right)))]))
            standing.append(len(right))
        results = engine.run("step", writing, pieces, random)
        for r, outputs, count in zip(writing, results, standing, strict=True):
            r.outputs.append([y[:count] for y in outputs])
            r.done, r.accepted = r.done + count, count

        free += [slot for r in running if r.done == len(r.tokens) for slot in r.slots]
        running = [r for r in running if r.done < len(r.tokens)]

    for r in every:
        for mixer, want in enumerate(alone(r.tokens)):
            got = torch.cat([outputs[mixer] for outputs in r.outputs])
            for part in slice(r.prompt), slice(r.prompt, None):
                assert relative_error(got[part], want[part]) < 8e-3, (r.prompt, mixer, part)
