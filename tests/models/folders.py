"""Copies of a checkpoint that a test may change, and what loading them must give."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.cases import checkpoint, tokens
from sennit.models import Qwen35

WEIGHTS = "model.safetensors"


def copy_of(name, tmp_path):
    return Path(shutil.copytree(checkpoint(name)[0], tmp_path / "a földer"))


def changed(entries, changes):
    """`...` removes a key."""
    return {key: value for key, value in (entries | changes).items() if value is not ...}


def edit(path, changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))


def rewrite_tensors(folder, change):
    tensors = change({key: x.clone() for key, x in load_file(folder / WEIGHTS).items()})
    save_file({key: x.clone() for key, x in tensors.items()}, folder / WEIGHTS)


def assert_loads_as_before(folder, name="untied"):
    got, want = Qwen35(folder, "cpu"), Qwen35(checkpoint(name)[0], "cpu")
    assert torch.equal(got(tokens(5)), want(tokens(5)))
    assert got.weight_bytes == want.weight_bytes


def assert_refused(folder, *words, error=ValueError):
    with pytest.raises(error, match=".*".join(re.escape(str(word)) for word in words)):
        Qwen35(folder, "cpu")
