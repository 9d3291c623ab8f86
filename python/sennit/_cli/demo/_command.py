"""The demo's arguments and its report."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

import sennit

from ._model import MIXERS, Model
from ._ranks import Ranks, join
from ._text import Text, printable
from ._training import RECIPES, Recipe, sample, score, train

_PROMPT_BYTES = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the demo's options to `parser`."""
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="what to learn (default: Python's own library)")
    mixers = "that of every layer (default: hybrid, which has one of each)"
    add("--mixer", choices=["hybrid", *MIXERS], default="hybrid", help=mixers)
    add("--device", choices=list(RECIPES), help="default: cuda if torch sees a GPU")
    steps = "default: 600 on a GPU and 350 on the CPU, or fewer on a short text"
    add("--steps", type=_whole(1, 10**9), metavar="N", help=steps)
    add("--seed", type=_whole(0, 2**63 - 1), default=0, metavar="N", help="default: 0")
    add("--prompt", metavar="TEXT", help="how the sample starts")
    add("--sample-bytes", type=_whole(0, 10**6), default=400, metavar="N", help="default: 400")


def main(args: argparse.Namespace) -> int:
    """Runs the demo and returns the exit status."""
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU that torch sees: run `python -m sennit info`")
    if args.prompt == "":
        raise ValueError("--prompt is empty: give it at least one character")
    text = Text.load(args.text)
    with join(device) as ranks:
        _run(args, text, device, ranks)
    return 0


def _run(args: argparse.Namespace, text: Text, device: str, ranks: Ranks) -> None:
    """Every rank trains. The first alone scores, samples and prints."""
    recipe = RECIPES[device].fitted_to(len(text.training)).shared_by(ranks.size)
    recipe = replace(recipe, steps=args.steps or recipe.steps)
    torch.manual_seed(args.seed)
    model = Model(args.mixer, recipe.layers, recipe.heads, recipe.head_size, recipe.length)
    model.to(device)
    if ranks.rank == 0:
        _describe(text, model, recipe, device, ranks)

    with sennit.trace() as calls:
        seconds = train(model, text.training.to(device), recipe, ranks)
        if ranks.rank > 0:
            return
        loss = score(model, text.held_out.to(device), recipe)
        written = sample(model, _prompt(args, text), args.sample_bytes)

    for op, route in dict.fromkeys((call.op, call.route) for call in calls):
        _report("route", f"{route} for {op}")
    _report("speed", f"{recipe.tokens / seconds:,.0f} tokens a second, for {seconds:.1f} s")
    _report("held-out loss", f"{loss:.2f} bits a byte")
    _report("entropy", f"{text.entropy():.2f} bits a byte, from byte frequencies alone")
    print("\nsample:\n" + printable(written.decode(errors="backslashreplace"), sys.stdout.encoding))


def _describe(text: Text, model: Model, recipe: Recipe, device: str, ranks: Ranks) -> None:
    layers = f"layers of {', '.join(model.kinds)}, {recipe.heads * recipe.head_size} wide"
    shared = f", shared by {ranks.size} processes" if ranks.size > 1 else ""
    _report("text", f"{text.name}, {len(text.data):,} bytes, of which a tenth is held out")
    _report("model", f"{layers}, {sum(p.numel() for p in model.parameters()):,} parameters")
    _report("device", f"{torch.cuda.get_device_name()}, bf16" if device == "cuda" else "cpu, fp32")
    _report("training", f"{recipe.steps} steps of {recipe.batch} x {recipe.length} tokens{shared}")


def _prompt(args: argparse.Namespace, text: Text) -> bytes:
    if args.prompt is not None:
        return os.fsencode(args.prompt)
    return b"\ndef " if args.text is None else bytes(text.held_out[:_PROMPT_BYTES].tolist())


def _report(label: str, value: str) -> None:
    print(f"{label + ':':<15}{printable(value, sys.stdout.encoding)}", flush=True)


def _whole(lowest: int, highest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not lowest <= (number := int(text)) <= highest:
            raise argparse.ArgumentTypeError(f"expected {lowest} to {highest}, got {number}")
        return number

    return whole_number
