"""Teaches a small hybrid to count with GRPO, once with equal bits and once without.

    pip install '.[hf]'
    python examples/grpo.py

A prompt is a run of digits, and the reward is the share of the answer's digits that count on from
the one before. Each rollout is used once, so the ratio of the trainer's probability to the
sampler's should be 1. The gap between their logarithms shows how far it is from that.
"""

import argparse
import contextlib
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

import sennit
import sennit.hf

DIGITS, PAD = 10, 10
PROMPTS, GROUP, LONGEST_PROMPT, ANSWER = 4, 16, 12, 4
CLIP = 0.2


class Run(NamedTuple):
    rewards: list[float]
    gap: float


def make_model(device: str) -> transformers.PreTrainedModel:
    head = 128 if device == "cuda" else 32  # the tuned kernels take 128
    config = transformers.Qwen3_5TextConfig(
        vocab_size=DIGITS + 1,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=head,
        linear_value_head_dim=head,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=head,
        pad_token_id=PAD,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return sennit.hf.patch(model.to(device))


def draw_prompts(device: str) -> Tensor:
    """Padded on the left. Each stands in the batch once for every answer of its group."""
    digits = torch.randint(DIGITS, (PROMPTS, LONGEST_PROMPT))
    is_pad = torch.arange(LONGEST_PROMPT) < torch.randint(LONGEST_PROMPT, (PROMPTS, 1))
    return digits.masked_fill(is_pad, PAD).repeat_interleave(GROUP, 0).to(device)


def step(model: transformers.PreTrainedModel, prompts: Tensor) -> tuple[Tensor, float, float]:
    """The loss, the mean reward and the largest gap."""
    mask = prompts != PAD
    rollout = model.eval().generate(
        prompts,
        attention_mask=mask,
        max_new_tokens=ANSWER,
        do_sample=True,
        top_k=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens, answers = rollout.sequences, rollout.sequences[:, -ANSWER:]
    sampled = sennit.selective_log_softmax(torch.stack(rollout.logits, 1), answers)

    mask = torch.nn.functional.pad(mask, (0, ANSWER - 1), value=True)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model.train()(
        tokens[:, :-1], mask, position_ids=positions, logits_to_keep=ANSWER, use_cache=False
    ).logits
    # `generate` returns its logits in fp32, and a row's sums depend on the dtype.
    gaps = sennit.selective_log_softmax(logits.float(), answers) - sampled

    counts_on = answers == (tokens[:, -ANSWER - 1 : -1] + 1) % DIGITS
    rewards = counts_on.float().mean(1).view(PROMPTS, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    ratios, advantages = gaps.exp(), advantages.view(-1, 1)
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -gains.mean(), rewards.mean().item(), gaps.abs().max().item()


def train(device: str, steps: int) -> Run:
    torch.manual_seed(0)
    model = make_model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    rewards, largest = [], 0.0
    for number in range(1, steps + 1):
        loss, reward, gap = step(model, draw_prompts(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rewards.append(reward)
        largest = max(largest, gap)
        if number in (1, steps) or number % 10 == 0:
            print(f"  step {number:3}  reward {reward:.2f}  gap {gap:.3g}")
    return Run(rewards, largest)


def main(argv: list[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60, help="of each of the two runs")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU: pass --device cpu")

    runs = {}
    for name, mode in ("with", sennit.batch_invariant), ("without", contextlib.nullcontext):
        print(f"{name} batch_invariant:")
        with mode():
            runs[name] = train(args.device, args.steps)
    for name, run in runs.items():
        print(f"largest gap {name} batch_invariant: {run.gap:.3g}")
    return runs


if __name__ == "__main__":
    main()
