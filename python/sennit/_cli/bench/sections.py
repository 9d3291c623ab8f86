"""The benchmark's sections: which cases, which implementations, measured how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from . import (
    attention,
    experts,
    functions,
    gdn,
    generate,
    head,
    kda,
    layer,
    measure,
    model,
    rowwise,
    serving,
    shard,
    ssd,
    ssd_chunks,
    sweep,
    training,
)
from .implementations import Implementation
from .measure import Floor
from .results import Measurement
from .workloads import Case


@dataclass(frozen=True)
class Section:
    """`growth` pairs the names of a case and of the one that its figures are divided by."""

    title: str
    cases: Sequence[Case]
    implementations: Sequence[Implementation]
    measure: Callable[[Case, Implementation, str, Measurement], Floor] = measure.on_gpu
    device: str = "cuda"
    forced_route: str | None = None
    growth: Sequence[tuple[str, str]] = ()
    needs: str = "torch"  # a package without which not even ours can run


_MIXED = 1300, 547, 2048, 963, 271, 3063
_EVEN = (1024,) * 8
_DECODE_MODES = (1, "eager"), (1, "graph"), (128, "graph")


def _against_first(cases: Sequence[Case]) -> list[tuple[str, str]]:
    return [(case.name, cases[0].name) for case in cases[1:]]


def _compared(title: str, cases: Sequence[Case], *implementations: Implementation) -> Section:
    return Section(title, cases, implementations, growth=_against_first(cases))


def _portable(title: str, case: Case, *implementations: Implementation) -> Section:
    return Section(f"{title}, portable route", [case], implementations, forced_route="portable")


def _cpu(title: str, case: Case, *implementations: Implementation) -> Section:
    cases = [replace(case, dtype=torch.float32)]
    return Section(f"{title}, CPU", cases, implementations, measure.on_cpu, device="cpu")


def _kda_sections() -> dict[str, Section]:
    def scan(batch: int, tokens: int, heads: int) -> kda.Scan:
        return kda.Scan(f"{batch}x{tokens}x{heads}", batch, tokens, heads)

    dense, short = scan(1, 8192, 96), scan(1, 8192, 32)
    packed = [
        replace(dense, name="packed-6x96", lengths=_MIXED),
        replace(dense, name="packed-8x1024x96", lengths=_EVEN),
    ]
    steps = [
        replace(
            scan(batch, 1, 32),
            name=f"batch {batch}, {mode}, {first} first",
            v_first=first == "V",
            graph=mode == "graph",
        )
        for batch, mode in _DECODE_MODES
        for first in "KV"
    ]
    rows = [dense, *packed, short, scan(4, 4096, 32), scan(1, 32768, 16)]
    both = kda.SENNIT, kda.FLA
    return {
        "kda": Section(
            "KDA",
            rows,
            (*both, kda.CUDNN, kda.FLASH_KDA),
            growth=_against_first([dense, *packed]),
        ),
        "slow-decay": Section(
            "KDA, slow decay",
            [replace(row, mean_bias=-9.0) for row in rows],
            (kda.SENNIT, kda.CUDNN),
        ),
        "unbounded": Section("KDA, unbounded gate", [replace(dense, lower_bound=None)], both),
        "recompute": Section(
            "KDA, against FLA with its tapes kept", [dense], (kda.SENNIT, kda.FLA_NO_RECOMPUTE)
        ),
        "scaling": _compared("KDA, ten times the tokens", [short, scan(1, 81920, 32)], *both),
        "decode": Section("KDA, decode", steps, kda.DECODERS, measure.decode),
        "portable": _portable("KDA", dense, *both),
        "startup": Section("KDA, start-up", [dense], both, measure.first_call),
        "cpu": _cpu("KDA", scan(1, 2048, 4), kda.SENNIT, kda.TRANSFORMERS),
    }


def _gdn_sections() -> dict[str, Section]:
    def scan(batch: int, tokens: int, keys: int, heads: int) -> gdn.Scan:
        return gdn.Scan(f"{batch}x{tokens}x{keys}/{heads}", batch, tokens, heads, key_heads=keys)

    title, dense = "Gated delta rule", scan(1, 8192, 16, 32)
    packed = replace(scan(1, 8192, 16, 64), name="packed-6x16/64", lengths=_MIXED)
    rows = [dense, scan(4, 4096, 16, 32), packed, scan(1, 32768, 16, 16)]
    sizes = [
        replace(scan(1, 8192, n, n), name=f"{n} heads of {k}/{v}", key_size=k, value_size=v)
        for n, k, v in ((32, 64, 64), (30, 96, 192), (8, 256, 256), (6, 256, 512))
    ]
    sizes += [
        replace(dense, name="16/32 in fp16", dtype=torch.float16),
        replace(dense, name="packed-1024x8x16/32", lengths=(8,) * 1024),
    ]
    steps = [
        gdn.Step(f"batch {batch}, {mode}", batch, 1, 32, graph=mode == "graph")
        for batch, mode in _DECODE_MODES
    ]
    return {
        "gdn": Section(title, rows, (gdn.SENNIT, gdn.FLASH_QLA, gdn.FLA, gdn.CUDNN)),
        "gdn-sizes": Section(f"{title}, 8192 tokens in other forms", sizes, (gdn.SENNIT, gdn.FLA)),
        "gdn-scaling": _compared(
            f"{title}, ten times the tokens", [dense, scan(1, 81920, 16, 32)], gdn.SENNIT
        ),
        "gdn-decode": Section(f"{title}, decode", steps, gdn.DECODERS, measure.decode),
        "gdn-portable": _portable(title, dense, gdn.SENNIT, gdn.FLA),
        "gdn-cpu": _cpu(title, scan(1, 2048, 4, 4), gdn.SENNIT, kda.TRANSFORMERS),
    }


def _ssd_sections() -> dict[str, Section]:
    def scan(batch: int, tokens: int, heads: int, groups: int) -> ssd.Scan:
        return ssd.Scan(f"{batch}x{tokens}x{heads}/{groups}", batch, tokens, heads, groups=groups)

    dense = scan(1, 8192, 128, 8)
    rows = [dense, scan(4, 4096, 128, 8), scan(4, 4096, 80, 1), scan(1, 32768, 32, 1)]
    packed = [
        replace(dense, name="packed-6x128/8", lengths=_MIXED),
        replace(dense, name="packed-8x1024x128/8", lengths=_EVEN),
    ]
    sizes = [
        replace(dense, name=f"P {p}, N {n}", head_size=p, state_size=n)
        for p, n in ((80, 128), (128, 128), (64, 64), (64, 256), (128, 256))
    ]
    functions = [
        function(name, 1, 8192, 128, _MIXED)
        for name, function in (
            ("cumsum", ssd_chunks.Cumsum),
            ("chunk state", ssd_chunks.ChunkState),
            ("varlen state", ssd_chunks.VarlenState),
            ("varlen scan", ssd_chunks.VarlenScan),
        )
    ]
    steps = [
        ssd.Step(f"batch {batch}, {mode}", batch, 1, 128, graph=mode == "graph")
        for batch, mode in _DECODE_MODES
    ]
    both = ssd.SENNIT, ssd.MAMBA_SSM
    return {
        "ssd": Section("Mamba-2", rows, both),
        "ssd-chunks": Section(
            "Mamba-2, Megatron's functions", functions, ssd_chunks.IMPLEMENTATIONS
        ),
        "ssd-sizes": Section("Mamba-2, other sizes", sizes, [ssd.SENNIT]),
        "ssd-packed": _compared("Mamba-2, packed", [dense, *packed], *both),
        "ssd-scaling": _compared(
            "Mamba-2, ten times the tokens", [dense, scan(1, 81920, 128, 8)], *both
        ),
        "ssd-decode": Section("Mamba-2, decode", steps, ssd.DECODERS, measure.decode),
        "ssd-portable": _portable("Mamba-2", dense, *both),
        "ssd-cpu": _cpu("Mamba-2", scan(1, 2048, 4, 1), ssd.SENNIT, kda.TRANSFORMERS),
    }


def _attention_sections() -> dict[str, Section]:
    def row(batch: int, tokens: int, heads: int, key_heads: int, size: int) -> attention.Attention:
        name = f"{batch}x{tokens}x{heads}/{key_heads}x{size}"
        return attention.Attention(name, batch, tokens, heads, key_heads=key_heads, size=size)

    first, short = row(2, 8192, 32, 8, 128), row(16, 1024, 32, 8, 128)
    full = replace(row(2, 8192, 16, 16, 128), name="2x8192x16/16x128-full", causal=False)
    rows = [first, full, short, row(2, 8192, 16, 4, 256), row(2, 8192, 32, 8, 64)]
    sizes = [
        replace(row(2, 8192, 16, 16, 192), name="2x8192x16/16x192/128", value_size=128),
        replace(first, name=f"{first.name}-fp16", dtype=torch.float16),
    ]
    packed = [
        replace(row(1, 16384, 32, 8, 128), name=f"packed-{name}x32/8x128", lengths=2 * lengths)
        for name, lengths in (("16x1024", _EVEN), ("12", _MIXED))
    ]
    steps = [
        attention.Step(f"16x8192x{h}/{hk}x{size}", 16, 1, h, graph=True, key_heads=hk, size=size)
        for h, hk, size in ((32, 8, 128), (16, 2, 256), (32, 8, 64))
    ]
    ours, cudnn, flash = attention.SENNIT, attention.CUDNN, attention.FLASH
    lengths = [row(1, 4096, 16, 4, 128), row(1, 40960, 16, 4, 128)]
    return {
        "attention": Section("Attention", rows, (ours, cudnn, flash)),
        "attention-sizes": Section("Attention, 192/128 and fp16", sizes, (ours, cudnn, flash)),
        "attention-deterministic": Section(
            "Attention, deterministic, against cuDNN's usual mode",
            rows,
            (attention.SENNIT_DETERMINISTIC, cudnn),
        ),
        "attention-packed": Section(
            "Attention, packed", [short, *packed], [ours], growth=[(packed[0].name, short.name)]
        ),
        "attention-scaling": _compared("Attention, ten times the tokens", lengths, ours),
        "attention-decode": Section("Attention, decode", steps, attention.DECODERS, measure.decode),
        "attention-portable": _portable("Attention", first, ours, flash),
        "attention-cpu": _cpu("Attention", row(1, 2048, 4, 4, 128), ours, flash),
    }


def _layer_sections() -> dict[str, Section]:
    def conv(channels: int) -> layer.Conv:
        return layer.Conv(f"4x4096x{channels}", 4, 4096, channels // 128)

    def norm(groups: int, size: int) -> layer.Norm:
        return layer.Norm(f"4x4096x{groups}x{size}", 4, 4096, groups, group_size=size, sliced=True)

    convs = [
        conv(8192),
        replace(conv(8192), name="packed-6x8192", batch=1, tokens=8192, lengths=_MIXED),
        replace(conv(10240), sliced=True),
        replace(conv(5376), sliced=True),
    ]
    heads = replace(norm(32, 128), before_gate=True, sliced=False)
    norms = [heads, norm(8, 1024), norm(1, 5120), norm(1, 8192)]
    return {
        "layer-conv": Section("Causal convolution", convs, [layer.SENNIT], measure.streaming),
        "layer-norm": Section("Gated RMS norm", norms, [layer.SENNIT], measure.streaming),
        "layer-rows": Section(
            "Norm, activations and rotary", rowwise.CASES, [rowwise.SENNIT], measure.streaming
        ),
        "layer-head": Section("Head and loss", head.CASES, [head.SENNIT, head.COMPILED]),
    }


def _serving_sections() -> dict[str, Section]:
    title = "A serving engine's calls on pools"
    return {"serving-calls": Section(title, serving.CASES, [serving.SENNIT], serving.measure)}


def _experts_sections() -> dict[str, Section]:
    qwen = experts.Experts("Qwen3.5-35B", 1, 8192, 256, hidden=2048, intermediate=512, top_k=8)
    nano = replace(qwen, name="Nemotron 3 Nano", heads=128, hidden=2688, intermediate=1856)
    cases = [
        qwen,
        replace(qwen, name="Qwen3.5-35B, 2048 tokens", tokens=2048),
        replace(nano, top_k=6, gated=False),
    ]
    return {"experts": Section("Routed experts", cases, [experts.SENNIT, experts.TRANSFORMERS])}


def _training_sections() -> dict[str, Section]:
    def section(title: str, cases: Sequence[Case], *peers: Implementation) -> Section:
        implementations = training.SENNIT, training.COMPILED, training.LIGER, *peers
        title = f"Training step, {title}"
        return Section(title, cases, implementations, training.measure, needs="transformers")

    qwen = training.QWEN, training.QWEN_LORA, training.QWEN_SMALL, training.QWEN_SPARSE
    delta, mamba = [*qwen, training.KIMI], [training.NEMOTRON, training.NEMOTRON_SHORT]
    return {
        "training-delta": section("delta rule models", delta, training.FLA, training.PLAIN),
        "training-mamba": section("Mamba-2 models", mamba, training.MAMBA_SSM, training.PLAIN),
        "training-shapes": section(f"{training.QWEN.name}, other batches", training.QWEN_SHAPES),
        "training-invariant": replace(
            section("with equal bits in any batch", [*delta, training.NEMOTRON]),
            implementations=(training.SENNIT, training.INVARIANT),
        ),
    }


def _distributed_sections() -> dict[str, Section]:
    cases = [
        shard.KdaScan("KDA 1x8192x32", 1, 8192, 32),
        shard.KdaScan("KDA 1x8192x96", 1, 8192, 96),
        gdn.Scan("GDN 1x8192x16/32", 1, 8192, 32),
        ssd.Scan("Mamba-2 1x8192x128/8", 1, 8192, 128),
    ]
    title = "Context parallelism, a middle rank without its traffic"
    return {"shard": Section(title, cases, shard.IMPLEMENTATIONS, shard.on_gpu)}


def _model_sections() -> dict[str, Section]:
    cases = [model.Text(f"prompt of {tokens}", 1, tokens, 8) for tokens in (128, 8192)]
    title = "Qwen3.5 at the 0.8B model's sizes, prefill and decode"
    both = model.SENNIT, generate.PLAIN
    steps = [
        model.Text(f"{name}, batch {batch}", batch, 1024, heads, sizes=sizes)
        for name, heads, sizes in [("0.8B", 8, model.Sizes()), ("4B", 16, model.SIZES_4B)]
        for batch in (1, 16, 64, 256)
    ]

    def decode(title: str, cases: Sequence[Case], *who: Implementation) -> Section:
        return Section(title, cases, who, generate.decoding, needs="transformers")

    step, fused = "a step of decode after 1024 tokens", generate.PATCHED
    loops = fused, generate.CAPTURED, generate.COMPILED, generate.PLAIN
    options = decode(f"Qwen3.5-0.8B, {step}", steps[:4], fused, generate.SAMPLED, generate.LORA)
    return {
        "model-generate": Section(title, cases, both, model.generation, needs="transformers"),
        "model-decode": decode(f"Qwen3.5, {step}", steps, model.SENNIT, fused, generate.INVARIANT),
        "model-options": replace(options, title=f"{options.title}, with options", needs="peft"),
        "model-loops": decode(f"Qwen3.5-0.8B, {step}, in each loop", steps[:1], *loops),
    }


def _sweep_sections() -> dict[str, Section]:
    ours, attentions = [sweep.SENNIT], [sweep.SENNIT, sweep.TORCH_ATTENTION]
    sections = {
        "kda": Section("KDA", sweep.KDA, ours),
        "gdn": Section("gated delta rule", sweep.GDN, ours),
        "ssd": Section("Mamba-2", sweep.SSD, ours),
        "attention": Section("attention", sweep.ATTENTION, attentions),
        "decode": Section("the scans' decode", sweep.STEPS, ours, measure.decode),
        "cache": Section("attention's decode", sweep.ATTENTION_STEPS, attentions, measure.decode),
        "functions": Section("the other functions", sweep.FUNCTIONS, [*ours, functions.TORCH]),
        "numpy": Section(
            "NumPy on the CPU", sweep.ON_THE_CPU, [*ours, sweep.NUMPY], measure.cpu_forward, "cpu"
        ),
    }
    return {
        f"sweep-{name}": replace(section, title=f"Sweep, {section.title}")
        for name, section in sections.items()
    }


# A mixer's main section has its family's name.
FAMILIES = {
    "kda": _kda_sections(),
    "gdn": _gdn_sections(),
    "ssd": _ssd_sections(),
    "attention": _attention_sections(),
    "layer": _layer_sections(),
    "serving": _serving_sections(),
    "experts": _experts_sections(),
    "training": _training_sections(),
    "model": _model_sections(),
    "distributed": _distributed_sections(),
    "sweep": _sweep_sections(),
}
SECTIONS = {name: section for family in FAMILIES.values() for name, section in family.items()}
ROWS = {case.name: case for name in FAMILIES if name in SECTIONS for case in SECTIONS[name].cases}
PEERS = {
    who.name: who
    for section in SECTIONS.values()
    for who in section.implementations
    if not who.ours
}
