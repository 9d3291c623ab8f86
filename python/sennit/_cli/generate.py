"""Streams a model's reply to a prompt."""

import argparse
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sennit.models import Model, Sampling, Tokenizer

_FILES = ["*.json", "*.jinja", "model*.safetensors"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder, or a name on the Hugging Face Hub")
    add("prompt", help="a user's message, or for a model without a chat template a text's start")
    add("--max-tokens", type=int, default=256, help="the most tokens to add (default: 256)")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, or the CPU if there is none)")
    add("--dtype", help="bfloat16, float16 or float32 (default: that of the weights)")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--sample", action="store_true", help="sample as the model recommends (default: greedy)")
    add("--seed", type=int, help="sample with this seed")


def _folder(name: str) -> Path:
    if (path := Path(name).expanduser()).exists():
        return path
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise ImportError(f"{name} is no folder, and a download needs huggingface_hub") from error
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # its HTTP library has errors of its own
        raise OSError(f"{name} is no folder, and cannot be downloaded: {error}") from error


def main(args: argparse.Namespace) -> int:
    if args.max_tokens < 1:
        raise ValueError(f"--max-tokens is {args.max_tokens}: expected at least 1")
    if not args.prompt:
        raise ValueError("the prompt is empty: the model needs a token to continue from")
    folder = _folder(args.model)
    model, tokenizer = Model(folder, args.device, args.dtype), Tokenizer(folder)
    if tokenizer.has_chat_template and not args.raw:
        prompt = tokenizer.encode_chat([{"role": "user", "content": args.prompt}])
    else:
        prompt = tokenizer.encode(args.prompt)
    samples = args.sample or args.seed is not None
    sampling = replace(model.sampling(), seed=args.seed) if samples else Sampling()
    if sampling.temperature == 0:
        advice = "raise it, or leave out --sample and --seed"
        raise ValueError(f"generation_config.json has a temperature of 0: {advice}")
    times = [time.perf_counter()]
    try:
        tokens = model.stream(prompt, args.max_tokens, sampling=sampling)
    except ValueError as error:
        raise ValueError(str(error).replace("max_new_tokens", "--max-tokens")) from None

    def reply() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            if token not in model.config.eos_token_ids:
                yield token

    encoding = sys.stdout.encoding or "utf-8"
    for text in tokenizer.decode_stream(reply()):
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    print(flush=True)
    added, dtype = len(times) - 1, str(model.dtype).removeprefix("torch.")
    rate = f" at {(added - 1) / (times[-1] - times[1]):.1f} tokens a second" if added > 1 else ""
    read = f"{len(prompt)} tokens read in {times[1] - times[0]:.2f} s"
    print(f"{dtype} on {model.device}: {read}, {added} added{rate}", file=sys.stderr)
    return 0
