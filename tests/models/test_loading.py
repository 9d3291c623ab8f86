"""Folders as people and tools leave them: those that must load, and those that must be refused."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.cases import checkpoint, logits_of, tokens, write
from sennit.models import Qwen35

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
KEY = "model.layers.1.linear_attn.A_log"


def copy_of(name, tmp_path):
    return Path(shutil.copytree(checkpoint(name)[0], tmp_path / "a földer"))


@pytest.fixture
def folder(tmp_path):
    return copy_of("untied", tmp_path)


@pytest.fixture
def sharded(tmp_path):
    return copy_of("sharded", tmp_path)


def changed(entries, changes):
    """`...` removes a key."""
    return {key: value for key, value in (entries | changes).items() if value is not ...}


def edit(path, changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))


def assert_loads_as_before(folder):
    want = Qwen35(checkpoint("untied")[0], "cpu")(tokens(5))
    assert torch.equal(Qwen35(folder, "cpu")(tokens(5)), want)


def assert_refused(folder, *words, error=ValueError):
    with pytest.raises(error, match=".*".join(re.escape(str(word)) for word in words)):
        Qwen35(folder, "cpu")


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
    "changes",
    [
        {"rope_parameters": ..., "rope_theta": 50, "partial_rotary_factor": 0.5},
        {
            "rope_parameters": {"rope_theta": 50, "mrope_section": [3, 3, 2]},
            "partial_rotary_factor": 0.5,
        },
        {"rope_parameters": {}, "rope_scaling": {"rope_theta": 50, "partial_rotary_factor": 0.5}},
        {"rope_scaling": None, "rope_theta": 7, "quantization_config": None},
        {"tie_word_embeddings": True},
    ],
    ids=["beside", "both places", "older name", "nulls", "a stored head wins"],
)
def test_other_spellings_of_a_config_give_the_same_model(folder, changes):
    edit(folder / "config.json", changes)
    assert_loads_as_before(folder)


def test_layer_types_follow_the_interval_if_they_are_not_listed(tmp_path):
    folder = copy_of("real heads", tmp_path)
    edit(folder / "config.json", {"layer_types": ..., "full_attention_interval": 2})
    want = ["linear_attention", "full_attention", "linear_attention"]
    assert Qwen35(folder, "cpu").config.layer_types == want


def test_the_generation_config_says_what_ends_a_text(folder):
    text = Qwen35(folder, "cpu").generate([1], 6)
    edit(folder / "generation_config.json", {"eos_token_id": [299, text[1]]})
    assert Qwen35(folder, "cpu").generate([1], 6) == text[:2]
    (folder / "generation_config.json").unlink()
    assert Qwen35(folder, "cpu").config.eos_token_ids == [300]


def test_a_tensor_of_several_pieces_is_read_and_converted_whole(tmp_path):
    sizes = checkpoint("untied")[1].config.to_dict() | {"vocab_size": 15001}
    sizes = changed(sizes, {"tie_word_embeddings": ...})
    reference = write(tmp_path, sizes, tied=True, dtypes=[torch.bfloat16])
    model = Qwen35(tmp_path, "cpu", torch.float32)
    torch.testing.assert_close(
        model([15000, 0]), logits_of(reference, [15000, 0]), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", ...),
        ("hidden_size", "72"),
        ("hidden_size", 72.5),
        ("hidden_size", 0),
        ("vocab_size", -1),
        ("vocab_size", 2**62),
        ("num_hidden_layers", 10**9),
        ("num_attention_heads", 3),
        ("linear_num_value_heads", 3),
        ("layer_types", ["full_attention"]),
        ("layer_types", ["sliding_attention"] * 4),
        ("rms_norm_eps", -1),
        ("rope_parameters", {"rope_theta": 0}),
        ("text_config", []),
        ("eos_token_id", "end"),
    ],
)
def test_a_bad_value_in_the_config_is_named(folder, key, value):
    edit(folder / "config.json", {key: value})
    assert_refused(folder, folder / "config.json", key, "expected")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "qwen3_5_moe"),
        ("hidden_act", "gelu"),
        ("attention_bias", True),
        ("quantization_config", {"quant_method": "fp8"}),
        ("rope_parameters", {"rope_type": "yarn"}),
        ("rope_scaling", {"type": "linear"}),
        ("rope_parameters", {"partial_rotary_factor": 0.1}),
        ("head_dim", 512),
        ("linear_key_head_dim", 12),
        ("linear_conv_kernel_dim", 5),
    ],
)
def test_another_kind_of_model_is_refused_by_key(folder, key, value):
    edit(folder / "config.json", {key: value})
    assert_refused(folder, folder / "config.json", key, error=NotImplementedError)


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
        (KEY, torch.ones(4, dtype=torch.int8), "has dtype I8"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(folder, key, tensor, problem):
    tensors = {name: x.clone() for name, x in load_file(folder / WEIGHTS).items()}
    save_file(changed(tensors, {key: tensor}), folder / WEIGHTS)
    error = NotImplementedError if "dtype" in problem else ValueError
    assert_refused(folder, f"{folder / WEIGHTS}: {key} {problem}", error=error)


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


def test_mutated_folders_load_or_are_refused_within_a_cap_on_memory_and_time(tmp_path):
    folder, script = copy_of("multimodal", tmp_path), Path(__file__).with_name("mutations.py")
    child = subprocess.run(
        [sys.executable, script, folder, "600"], capture_output=True, text=True, check=False
    )
    assert child.returncode == 0, child.stderr[-2000:]
    loaded, refused = map(int, child.stdout.split())
    assert min(loaded, refused) > 50
