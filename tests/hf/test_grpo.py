"""The GRPO example learns its task, and what the guide to equal bits says of training holds."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import sennit
from hf.cases import padding, patched, plain, results, tokens
from support.checks import assert_same_bits

ROOT = Path(__file__).parents[2]
main = runpy.run_path(ROOT / "examples" / "grpo.py")["main"]


def test_the_example_learns_to_count_with_no_gap(device, capsys):
    runs = main(["--steps", "25", "--device", device])
    assert runs["with"].gap == 0 < runs["without"].gap
    assert all(run.rewards[0] < 0.2 < 0.4 < run.rewards[-1] for run in runs.values())
    assert "largest gap with batch_invariant: 0\n" in capsys.readouterr().out


def test_the_example_refuses_a_run_without_steps(capsys):
    with pytest.raises(SystemExit):
        main(["--steps", "0"])
    assert "--steps must be at least 1" in capsys.readouterr().err


def test_the_guide_runs():
    guide = (ROOT / "docs" / "guides" / "equal-bits.md").read_text()
    prompts = {"input_ids": tokens(2, 66), "attention_mask": padding([(5, 0), (0, 0)], 66)}
    names = {"sennit": sennit, "torch": torch, "model": plain("qwen3_5"), "prompts": prompts}
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names)
    assert names["logits"].shape[1] == 8


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_checkpoints_may_be_recomputed_after_the_block(reentrant):
    model, ids, mask = patched("nemotron_h").train(), tokens(2, 70), padding([(9, 0), (0, 4)], 70)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with sennit.batch_invariant():
        want = results(model, model(ids, mask, use_cache=False).logits, ids)
        logits = model(ids, mask, use_cache=False).logits
    assert_same_bits(results(model, logits, ids), want)
