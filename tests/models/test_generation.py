"""Where a text ends: at the end of a turn, at NaN logits, at a full sequence, and at Ctrl-C."""

import contextlib
import json
import signal

import pytest
import tokenizers
import torch
import transformers

from models.cases import checkpoint, tokens
from models.folders import assert_refused, edit, rewrite_tensors
from sennit.models import Qwen35

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


@pytest.fixture
def model(device):
    return Qwen35(checkpoint("untied")[0], device)


def save_tokenizer(folder, names, eos_token):
    vocabulary = {f"<{index}>": index for index in range(301) if index not in names.values()}
    raw = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary | names, "<0>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=raw, eos_token=eos_token)
    tokenizer.save_pretrained(folder)


def test_the_generation_config_says_what_ends_a_text(folder):
    text = Qwen35(folder, "cpu").generate([1], 6)
    edit(folder / "generation_config.json", {"eos_token_id": [299, text[1]]})
    assert Qwen35(folder, "cpu").generate([1], 6) == text[:2]
    (folder / "generation_config.json").unlink()
    assert Qwen35(folder, "cpu").config.eos_token_ids == [300]


@pytest.mark.parametrize(
    ("turn", "eos_token"),
    [("<|im_end|>", "<|im_end|>"), ("<|im_end|>", "<|endoftext|>"), ("<eot>", "<eot>")],
)
def test_a_chat_model_stops_at_the_end_of_its_turn(folder, turn, eos_token):
    text = Qwen35(folder, "cpu").generate([1], 6)
    save_tokenizer(folder, {"<|endoftext|>": 300, turn: text[1]}, eos_token)
    model = Qwen35(folder, "cpu")
    assert model.config.eos_token_ids == [300, text[1]]
    assert model.generate([1], 6) == text[:2]


@pytest.mark.parametrize("eos_token", ["<eot>", {"content": "<eot>"}], ids=["text", "object"])
def test_the_tokenizers_config_alone_may_give_the_end_of_a_turn(folder, eos_token):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps({"eos_token": eos_token}))
    assert_refused(folder, path, "eos_token", "<eot>", "tokenizer.json")
    (folder / "tokenizer.json").write_text("version https://git-lfs")
    assert_refused(folder, folder / "tokenizer.json", "expected a JSON object")
    edit(path, {"added_tokens_decoder": {"7": {"content": "<eot>"}}})
    assert Qwen35(folder, "cpu").config.eos_token_ids == [300, 7]


@pytest.mark.parametrize(
    ("key", "factor", "dtype"),
    [
        ("model.norm.weight", torch.nan, torch.float32),
        ("model.layers.0.mlp.down_proj.weight", 2e5, torch.float16),
        ("lm_head.weight", 5e4, torch.float16),
    ],
    ids=["a NaN weight", "overflow in a layer", "overflow in the head"],
)
def test_logits_that_are_not_finite_give_no_token(folder, device, key, factor, dtype):
    rewrite_tensors(folder, lambda tensors: tensors | {key: factor * tensors[key]})
    sequence = Qwen35(folder, device, dtype).sequence(9)
    for ids in [1, 2, 3], [4]:
        assert not sequence.feed(ids).max().isfinite()
        with pytest.raises(RuntimeError, match=f"after {len(sequence)} tokens are NaN or infinite"):
            next(sequence.stream(1))
    assert len(sequence) == 4


def test_a_stream_that_overruns_its_sequence_is_an_error(model):
    text, sequence, seen = model.generate([1, 2], 8, stop=[]), model.sequence(10), []
    sequence.feed([1, 2])
    with pytest.raises(ValueError, match="capacity of 10"):
        seen.extend(sequence.stream(9, stop=[]))
    assert (seen, len(sequence)) == (text, 10)
    sequence.reset()
    sequence.feed([1, 2])
    assert list(sequence.stream(99, stop=text[0])) == text[:1]


def test_a_stream_that_is_left_keeps_the_tokens_that_it_gave(model):
    sequence = model.sequence(10)
    sequence.feed([1, 2])
    text = [1, 2, next(sequence.stream(5)), next(sequence.stream(5))]
    assert text[2:] == model.generate([1, 2], 2)
    assert len(sequence) == 4
    torch.testing.assert_close(sequence.feed(3), model([*text, 3])[-1], rtol=0, atol=1e-4)
    next(sequence.stream(5))
    sequence.reset()
    assert len(sequence) == 0


@contextlib.contextmanager
def ctrl_c():
    """It comes after a twentieth of a second of this process's work."""
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield lambda: signal.setitimer(signal.ITIMER_PROF, 0.05)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def test_ctrl_c_loses_no_token_of_a_stream(model):
    sequence = model.sequence(30000)
    for _ in range(10):
        sequence.reset()
        sequence.feed([3])
        seen = [next(stream := sequence.stream(29000, stop=[]))]
        with ctrl_c() as press:
            press()
            seen.extend(stream)
        assert len(sequence) == 1 + len(seen)
    seen.extend(sequence.stream(2, stop=[]))
    assert seen == model.generate([3], len(seen), stop=[])


@pytest.mark.parametrize("all_logits", [False, True])
def test_ctrl_c_stops_a_prompt_between_its_pieces(model, all_logits):
    ids = tokens(20000)
    sequence, other = (model.sequence(len(ids), piece_tokens=4) for _ in range(2))
    model(ids[:9])  # a first call is slow to reach the extension

    def pressing():
        yield from ids
        press()

    with ctrl_c() as press:
        sequence.feed(pressing(), all_logits=all_logits)
    taken = len(sequence)
    assert 0 < taken < len(ids)
    assert taken % 4 == 0
    other.feed(ids[:taken])
    assert list(sequence.stream(3, stop=[])) == list(other.stream(3, stop=[]))
    assert torch.equal(sequence.feed([5, 6]), other.feed([5, 6]))
