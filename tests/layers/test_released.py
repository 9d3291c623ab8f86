"""State dicts that the first release saved still open, and give the outputs that they gave then."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sennit import layers
from support.checks import assert_within


@pytest.mark.parametrize("kind", ["KDA", "GatedDeltaRule", "Mamba2", "GatedAttention"])
@torch.no_grad()
def test_saved_weights_open_whole_and_give_their_output(kind):
    saved, prefix = load_file(Path(__file__).with_name("released.safetensors")), f"{kind}/weights/"
    weights = {key.removeprefix(prefix): x for key, x in saved.items() if key.startswith(prefix)}
    layer = getattr(layers, kind)(32, 2, 16)
    layer.load_state_dict(weights, strict=True)
    assert_within({"y": layer(saved[f"{kind}/x"])}, {"y": saved[f"{kind}/y"]}, {"y": 1e-5})
