"""Small cases that together launch every kernel of the decoder, alone and in a step's graph.

docs/internals/adding-a-kernel.md says how to run them under compute-sanitizer.
"""

import pytest
import torch

import sennit
from hf.cases import build
from models.cases import tokens
from models.checks import check_buffers, check_logits
from models.families import family
from sennit.models import Model

pytestmark = pytest.mark.sanitizer

SIZES = 9, 1, 1


@pytest.mark.parametrize("index", [0, 1], ids=["linear", "full"])
def test_a_layer_stays_within_each_buffer(route, index):
    check_buffers("every row length", index, route.device, torch.bfloat16, SIZES)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_small_heads_stay_within_each_buffer(route, dtype):
    for index in 0, 1:
        check_buffers("untied", index, route.device, dtype, SIZES)


def test_a_model_stays_in_bounds(route):
    check_logits("real heads", route.device, torch.bfloat16, SIZES)


@pytest.mark.parametrize("name", ["qwen3_next", "nemotron_h, latent", "kimi_linear"])
def test_a_family_stays_in_bounds(route, name):
    """The steps come after enough keys for latent attention to split them."""
    sequence = Model(family(name)[0], route.device, torch.bfloat16).sequence(40)
    for count in 35, 3, 1:
        assert sequence.feed(tokens(count)).isfinite().all()


@pytest.mark.filterwarnings("ignore:.*slower portable route")
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_replayed_chunk_stays_in_bounds(route, name, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    build(name, **sizes).save_pretrained(tmp_path)
    model = Model(tmp_path, route.device, torch.bfloat16)
    with sennit.batch_invariant():
        sequence = model.sequence(70)
        for count in 62, 1, 1, 1, 3:
            assert sequence.feed([3] * count).isfinite().all()
