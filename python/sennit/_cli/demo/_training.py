"""Training, scoring and sampling. Losses are in bits per byte."""

import math
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from ._model import Model
from ._ranks import Ranks

_MAX_PASSES = 4
_MIN_LENGTH = 64
_HELD_OUT_BATCHES = 32
_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Recipe:
    """The model's size and how long it trains."""

    layers: int
    heads: int
    head_size: int
    batch: int
    length: int
    steps: int
    learning_rate: float

    @property
    def tokens(self) -> int:
        return self.steps * self.batch * self.length

    def fitted_to(self, text_bytes: int) -> "Recipe":
        """Trains less on a short text, which the model would otherwise learn by heart."""
        budget = min(self.tokens, _MAX_PASSES * text_bytes)
        per_step = max(budget // self.steps, _MIN_LENGTH)
        length = min(self.length, per_step)
        batch = per_step // length
        rate = self.learning_rate * (batch * length / (self.batch * self.length)) ** 0.25
        steps = min(self.steps, budget // (batch * length))
        return replace(self, batch=batch, length=length, steps=steps, learning_rate=rate)

    def shared_by(self, ranks: int) -> "Recipe":
        """Rounds the batch up, so that each rank has as many rows."""
        return replace(self, batch=math.ceil(self.batch / ranks) * ranks)


RECIPES = {
    "cpu": Recipe(4, 3, 32, batch=8, length=128, steps=350, learning_rate=6e-3),
    "cuda": Recipe(4, 4, 128, batch=32, length=512, steps=600, learning_rate=2e-3),
}


def train(model: Model, data: Tensor, recipe: Recipe, ranks: Ranks) -> float:
    """Runs AdamW on random windows of `data`, and returns the seconds that the steps took.

    Ranks that have the same seed draw the same batch, and each takes its rows of it.
    """
    replica = ranks.replicate(model.train())
    optimizer = torch.optim.AdamW(
        model.parameters(), recipe.learning_rate, betas=(0.9, 0.95), fused=True
    )
    warm_up = max(recipe.steps // 20, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / recipe.steps)
    )
    windows = data.unfold(0, recipe.length + 1, 1)
    start = time.perf_counter()
    steps, hidden = range(recipe.steps), ranks.rank > 0
    with tqdm(steps, desc="training", unit="step", mininterval=0.5, disable=hidden) as progress:
        for step in progress:
            starts = torch.randint(len(windows), [recipe.batch], device=data.device)
            loss = _loss(replica, windows[starts[ranks.rank :: ranks.size]])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            # Reading the loss waits for the device, which also makes the clock right.
            if step % 10 == 0 or step == recipe.steps - 1:
                progress.set_postfix_str(f"loss {loss.item():.2f}", refresh=False)
    return time.perf_counter() - start


@torch.no_grad()
def score(model: Model, data: Tensor, recipe: Recipe) -> float:
    """The loss on windows spread evenly over `data`."""
    model.eval()
    length = min(recipe.length, len(data) - 1)
    windows = data.unfold(0, length + 1, length)
    windows = windows[:: math.ceil(len(windows) / (_HELD_OUT_BATCHES * recipe.batch))]
    batches = torch.split(windows, recipe.batch)
    return sum(_loss(model, batch).item() * len(batch) for batch in batches) / len(windows)


@torch.no_grad()
def sample(model: Model, prompt: bytes, count: int) -> bytes:
    """Prefills with `prompt`, then decodes `count` more bytes one at a time."""
    model.eval()
    pieces = [torch.tensor([list(prompt)], device=model.embed.weight.device)]
    caches = model.new_caches(len(prompt) + count)
    for _ in range(count):
        logits = model(pieces[-1], caches)
        pieces.append(torch.multinomial((logits[:, -1] / _TEMPERATURE).softmax(-1), 1))
    return bytes(torch.cat(pieces, dim=1)[0].tolist())


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1])
    nats = functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long())
    return nats / math.log(2)
