"""The guide's model decodes in a CUDA graph as it is written."""

import re
from pathlib import Path

import pytest
import torch

import sennit

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "torch.md"


@pytest.mark.gpu
def test_the_guides_graph_gives_the_output_of_token_100():
    model, *_, graph = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    names = {}
    torch.manual_seed(0)
    exec(model, names)
    exec(graph, names)
    sennit.synchronize()
    with torch.no_grad():
        want = names["model"](names["x"][:, :101])[:, -1:]
    torch.testing.assert_close(names["y"], want, atol=6e-2, rtol=0)
