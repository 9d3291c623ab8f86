"""Folders as people and tools leave them: those that must load, and those that must be refused."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from models.cases import checkpoint, logits_of, write
from models.folders import (
    WEIGHTS,
    assert_loads_as_before,
    assert_refused,
    changed,
    copy_of,
    edit,
    rewrite_tensors,
)
from sennit.models import Qwen35

INDEX = "model.safetensors.index.json"
KEY = "model.layers.1.linear_attn.A_log"


@pytest.fixture
def sharded(tmp_path):
    return copy_of("sharded", tmp_path)


def test_json_may_have_a_byte_order_mark_and_crlf(sharded):
    for path in sharded.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_loads_as_before(sharded)


def test_files_may_be_links_as_in_hugging_faces_cache(tmp_path):
    for path in checkpoint("sharded")[0].iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert_loads_as_before(tmp_path)


def test_the_towers_that_are_not_read_may_be_absent(sharded):
    names = json.loads((sharded / INDEX).read_text())["weight_map"]
    absent = dict.fromkeys(["model.visual.merger.weight", "mtp.fc.weight"], "absent.safetensors")
    edit(sharded / INDEX, {"weight_map": names | absent})
    assert_loads_as_before(sharded)


@pytest.mark.parametrize(
    ("everything", "decoder"),
    [
        ("", ""),
        ("", "language_model.model."),
        ("", "model.language_model.language_model.language_model."),
        ("_orig_mod.", "model."),
        ("module.base_model.model.", "model.language_model."),
    ],
)
def test_keys_may_have_the_prefixes_of_wrappers(folder, everything, decoder):
    def renamed(key):
        key = key.replace("layers.1.", "layers.1._checkpoint_wrapped_module.")
        return everything + key.replace("model.", decoder)

    tower = {f"{decoder}visual.norm.weight": torch.ones(1)}
    rewrite_tensors(folder, lambda tensors: {renamed(key): x for key, x in tensors.items()} | tower)
    assert_loads_as_before(folder)


@pytest.mark.parametrize("both", [False, True], ids=["as the head", "twice"])
def test_tied_weights_are_read_once_under_either_name(tmp_path, both):
    folder, key = copy_of("tied", tmp_path), "model.embed_tokens.weight"
    rewrite_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors[key]})
    if not both:
        rewrite_tensors(folder, lambda tensors: changed(tensors, {key: ...}))
    assert_loads_as_before(folder, "tied")


def test_an_adapter_beside_the_weights_is_refused(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert_refused(folder, folder / "adapter_config.json", "merge", error=NotImplementedError)


def test_a_tensor_of_several_pieces_is_read_and_converted_whole(tmp_path):
    sizes = checkpoint("untied")[1].config.to_dict() | {"vocab_size": 15001}
    sizes = changed(sizes, {"tie_word_embeddings": ...})
    reference = write(tmp_path, sizes, tied=True, dtypes=[torch.bfloat16])
    model = Qwen35(tmp_path, "cpu", torch.float32)
    torch.testing.assert_close(
        model([15000, 0]), logits_of(reference, [15000, 0]), rtol=0, atol=1e-4
    )


def test_sizes_that_the_weights_do_not_have_are_refused_before_any_allocation(folder):
    edit(folder / "config.json", {"vocab_size": 2**24, "hidden_size": 2**16})
    assert_refused(folder, WEIGHTS, "embed_tokens.weight has shape [301, 72]", "[16777216, 65536]")


@pytest.mark.parametrize(
    ("key", "tensor", "problem"),
    [
        (KEY, ..., "is missing"),
        ("lm_head.weight", ..., "is missing"),
        (KEY, torch.ones(5), "has shape [5], but config.json implies [4]"),
        ("model.layers.0.mlp.up_proj.weight", torch.ones(72, 104), "has shape [72, 104]"),
        ("model.layers.0.mlp.up_proj.bias", torch.ones(104), "has no place"),
        ("lm_head.bias", torch.ones(301), "has no place"),
        ("model.embed_tokens.lora_embedding_A.default", torch.ones(2, 301), "has no place"),
        ("norm.weight", torch.ones(72), "name the same tensor"),
        (KEY, torch.ones(4, dtype=torch.int8), "has dtype I8"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(folder, key, tensor, problem):
    rewrite_tensors(folder, lambda tensors: changed(tensors, {key: tensor}))
    error = NotImplementedError if "dtype" in problem else ValueError
    assert_refused(folder, folder / WEIGHTS, key, problem, error=error)


@pytest.mark.parametrize("name", ["untied", "sharded"])
def test_a_download_that_resumed_too_early_is_refused(tmp_path, name):
    folder = copy_of(name, tmp_path)
    path = max(folder.glob("*.safetensors"))
    data = path.read_bytes()
    path.write_bytes(data[:-64] + data[-128:])
    assert_refused(folder, path, "too long")


def test_a_truncated_shard_names_the_tensor_that_is_cut(sharded):
    name = json.loads((sharded / INDEX).read_text())["weight_map"]["model.norm.weight"]
    os.truncate(sharded / name, (sharded / name).stat().st_size - 1)
    assert_refused(sharded, sharded / name, "model.norm.weight is cut short")


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("config.json", None, "No such file"),
        ("config.json", b"", "expected a JSON object"),
        ("config.json", b'{"a": 1,\n}', "line 2"),
        ("config.json", b"[" * 10**5, "expected a JSON object"),
        ("config.json", 2**34, "larger than the limit"),
        ("config.json", "pipe", "not a regular file"),
        ("generation_config.json", b"{", "expected a JSON object"),
        (WEIGHTS, None, f"nor {INDEX}"),
        (WEIGHTS, b"", "no safetensors header"),
        (WEIGHTS, b"\2" + bytes(7) + b"[]", "header is not valid"),
        (WEIGHTS, b"\xff" * 16, "header claims"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (WEIGHTS, "pipe", "not a regular file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named(folder, name, content, problem):
    path = folder / name
    path.unlink()
    if content == "pipe":
        os.mkfifo(path)
    elif isinstance(content, int):
        path.touch()
        os.truncate(path, content)
    elif content is not None:
        path.write_bytes(content)
    assert_refused(folder, name, problem)


def test_a_name_that_is_no_folder_is_refused(folder):
    for path in folder / "Qwen/Qwen3.5-0.8B", folder / "config.json":
        assert_refused(path, path, "expected a folder")


def test_the_index_cannot_name_a_file_elsewhere_or_a_wrong_one(sharded):
    names = json.loads((sharded / INDEX).read_text())["weight_map"]
    outside = shutil.copy(sharded / names[KEY], sharded.parent)
    for name in outside, f"../{names[KEY]}", f"x/../../{names[KEY]}":
        edit(sharded / INDEX, {"weight_map": names | {KEY: name}})
        assert_refused(sharded, sharded / INDEX, KEY, "inside the folder")
    edit(sharded / INDEX, {"weight_map": names | {KEY: "absent.safetensors"}})
    assert_refused(sharded, sharded / INDEX, KEY, "absent.safetensors")
    wrong = next(name for name in names.values() if name != names[KEY])
    edit(sharded / INDEX, {"weight_map": names | {KEY: wrong}})
    assert_refused(sharded, sharded / wrong, KEY, "is missing")


@pytest.mark.parametrize("name", ["multimodal", "nemotron_h, latent", "kimi_linear"])
def test_mutated_folders_load_or_are_refused_within_a_cap_on_memory_and_time(tmp_path, name):
    folder, script = copy_of(name, tmp_path), Path(__file__).with_name("mutations.py")
    child = subprocess.run(
        [sys.executable, script, folder, "600"], capture_output=True, text=True, check=False
    )
    assert child.returncode == 0, child.stderr[-2000:]
    loaded, refused = map(int, child.stdout.split())
    assert min(loaded, refused) > 50
