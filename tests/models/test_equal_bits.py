"""In `batch_invariant`, the runner gives a text the same bits however it is fed."""

import pytest
import torch

import sennit
import sennit.hf
from models.cases import tokens
from models.checks import in_pieces
from models.families import PLAIN, family
from sennit.models import Model, Sampling

pytestmark = pytest.mark.filterwarnings("ignore:.*slower portable route")

PIECES = 1, 1, 60, *[1] * 4, 62, 1, 7
TEXT = tokens(sum(PIECES))


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_prompts_and_steps_have_the_logits_of_the_training_forward(name, dtype, device, tmp_path):
    folder, reference = family(name)
    trained = type(reference).from_pretrained(folder, dtype=dtype)
    trained.save_pretrained(tmp_path)
    trained, model = sennit.hf.patch(trained).to(device).train(), Model(tmp_path, device, dtype)
    with sennit.batch_invariant():
        want = trained(torch.tensor([TEXT], device=device), use_cache=False).logits[0]
        sequence = model.sequence(len(TEXT), piece_tokens=50)
        got = [sequence.feed(piece, all_logits=True) for piece in in_pieces(TEXT, PIECES)]
        whole = model.sequence(len(TEXT)).feed(TEXT, all_logits=True)
    assert torch.equal(torch.cat(got), want)
    assert torch.equal(whole, want)


@pytest.mark.parametrize("name", PLAIN)
def test_a_completion_does_not_depend_on_its_batch(name, device):
    model, sampling = (
        Model(family(name)[0], device, torch.bfloat16),
        Sampling(temperature=1.0, seed=3),
    )
    prompts = [tokens(61), tokens(1, seed=1), tokens(126, seed=2)]
    with sennit.batch_invariant():
        (alone,) = model.generate_batch(prompts[:1], 6, sampling=sampling)
        assert model.generate_batch(prompts, 6, sampling=sampling)[0] == alone


def test_caches_from_outside_the_block_are_refused_in_it():
    model = Model(family("llama")[0], "cpu")
    sequence, batch = model.sequence(8), model.batch(1, 8)
    batch.add([1, 2])
    for call in lambda: sequence.feed([1]), batch.step:
        with sennit.batch_invariant(), pytest.raises(NotImplementedError, match="made outside"):
            call()
    assert len(batch.step()) == 1
