"""Copies of a checkpoint that a test may change, and what loading them must give."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.cases import checkpoint, tokens
from models.families import FAMILIES, family
from sennit.models import Model

WEIGHTS = "model.safetensors"


def _original(name):
    return (family if name in FAMILIES else checkpoint)(name)[0]


def copy_of(name, tmp_path, changes=None):
    """`changes` are made to its config."""
    folder = Path(shutil.copytree(_original(name), tmp_path / "a földer"))
    if changes:
        edit(folder / "config.json", changes)
    return folder


def changed(entries, changes):
    """`...` removes a key."""
    return {key: value for key, value in (entries | changes).items() if value is not ...}


def edit(path, changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))


def rewrite_tensors(folder, change):
    tensors = change({key: x.clone() for key, x in load_file(folder / WEIGHTS).items()})
    save_file({key: x.clone() for key, x in tensors.items()}, folder / WEIGHTS)


def assert_loads_as_before(folder, name="untied"):
    got, want = Model(folder, "cpu"), Model(_original(name), "cpu")
    assert torch.equal(got(tokens(5)), want(tokens(5)))
    assert got.weight_bytes == want.weight_bytes


def assert_refused(folder, *words, error=ValueError):
    with pytest.raises(error, match=".*".join(re.escape(str(word)) for word in words)):
        Model(folder, "cpu")
