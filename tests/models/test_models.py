"""sennit.models against transformers, on checkpoints that it wrote."""

import ctypes
import gc

import numpy as np
import pytest
import torch

from models.cases import CHECKPOINTS, checkpoint, greedy_of, logits_of, tokens
from models.checks import check_buffers, check_logits
from sennit.models import Qwen35


@pytest.mark.parametrize("index", [0, 1], ids=["linear", "full"])
def test_each_scratch_buffer_matches_transformers_in_bf16(route, index):
    check_buffers("real heads", index, route.device, torch.bfloat16)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("name", ["real heads", "untied"])
def test_each_scratch_buffer_matches_transformers(route, name, index, dtype):
    check_buffers(name, index, route.device, dtype)


def test_logits_match_transformers_in_bf16(route):
    check_logits("real heads", route.device, torch.bfloat16)


@pytest.mark.untuned
def test_logits_match_transformers_in_fp16(route):
    check_logits("real heads", route.device, torch.float16)


@pytest.mark.untuned
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_match_transformers(route, name):
    check_logits(name, route.device, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["0.8B widths", "4B widths"])
def test_logits_match_transformers_at_the_widths_of_released_models(route, name):
    check_logits(name, route.device, torch.bfloat16, (300, 1, 1, 260, 1), piece_tokens=None)


@pytest.mark.untuned
@pytest.mark.parametrize("name", ["real heads", "untied", "multimodal"])
def test_greedy_tokens_equal_transformers(route, name):
    folder, reference = checkpoint(name)
    want = greedy_of(reference, tokens(9), 24)
    assert len(set(want)) > 8, "a text that repeats itself would prove little"
    assert Qwen35(folder, route.device).generate(tokens(9), 24) == want


def test_each_generated_token_is_the_likeliest_after_the_text_before(route):
    folder, reference = checkpoint("real heads")
    prompt = tokens(5)
    added = Qwen35(folder, route.device, torch.bfloat16).generate(prompt, 140, stop=[])
    logits = logits_of(reference, prompt + added)[len(prompt) - 1 : -1]
    shortfall = logits.max(-1).values - logits[range(140), added]
    assert shortfall.max() < 0.15 * logits.std()


def test_a_reset_sequence_repeats_itself_beside_another(route):
    model = Qwen35(checkpoint("real heads")[0], route.device, torch.bfloat16)
    sequence, other = model.sequence(20), model.sequence(40)
    del model
    gc.collect()

    def run():
        steps = [tokens(3), *([token] for token in tokens(4, seed=1))]
        logits = []
        for ids in steps:
            logits.append(sequence.feed(ids))
            other.feed(ids[::-1])
        return torch.stack(logits)

    first = run()
    sequence.reset()
    assert len(sequence) == 0
    assert torch.equal(run(), first)


@pytest.fixture
def model(device):
    return Qwen35(checkpoint("untied")[0], device)


@pytest.mark.filterwarnings("ignore:sennit runs")
class TestInterface:
    def test_the_dtype_is_the_stored_embeddings_and_a_tied_head_is_not_copied(self, model):
        assert Qwen35(checkpoint("mixed dtypes")[0], model.device).dtype == torch.bfloat16
        assert model.dtype == torch.float32
        assert model.weight_bytes == 4 * checkpoint("untied")[1].num_parameters()
        tied = Qwen35(checkpoint("tied")[0], model.device)
        assert tied.weight_bytes == model.weight_bytes - 4 * 301 * 72

    def test_generation_ends_at_a_stop_token_or_the_count(self, model):
        text = model.generate([1, 2], 12, stop=[])
        assert len(text) == 12
        assert model.generate([1, 2], 12, stop=[text[5]]) == text[: text.index(text[5]) + 1]
        assert model.generate([1, 2], 0) == []
        sequence = model.sequence(10)
        sequence.feed([1, 2])
        assert [*sequence.stream(3, stop=[]), *sequence.stream(5, stop=[])] == text[:8]

    def test_ids_may_be_tensors_or_arrays(self, model):
        want = model([4, 5, 6])
        for ids in torch.tensor([[4, 5, 6]], device=model.device), np.arange(4, 7), range(4, 7):
            assert torch.equal(model(ids), want)
        for token in 4, np.int64(4), np.array(4), torch.tensor(4, device=model.device):
            assert torch.equal(model.sequence(1).feed(token), model([4])[0])

    @pytest.mark.parametrize(
        ("ids", "error", "message"),
        [
            ([], ValueError, "ids is empty"),
            ([1, 301], ValueError, r"ids\[1\] is 301: expected 0 to 300"),
            ([-100], ValueError, r"ids\[0\] is -100"),
            ([1] * 5, ValueError, "5 more tokens after 2 exceed the capacity of 6"),
            ([1.0], TypeError, r"ids\[0\] has type float"),
            ("text", TypeError, "ids has type str"),
            (torch.ones(2, 2, dtype=torch.int64), ValueError, r"shape \[2, 2\]"),
        ],
    )
    def test_refused_tokens_leave_the_sequence_as_it_was(self, model, ids, error, message):
        sequence = model.sequence(6)
        sequence.feed([1, 2])
        with pytest.raises(error, match=message):
            sequence.feed(ids)
        assert len(sequence) == 2
        torch.testing.assert_close(sequence.feed([3]), model([1, 2, 3])[-1], rtol=0, atol=1e-4)

    def test_other_bad_arguments_are_named(self, model):
        x, folder = torch.zeros(3, 72, device=model.device), checkpoint("untied")[0]
        refusals = [
            (ValueError, "capacity is 0", lambda: model.sequence(0)),
            (ValueError, "capacity is 2147483648", lambda: model.sequence(2**31)),
            (ValueError, "piece_tokens is 0", lambda: model.sequence(1, piece_tokens=0)),
            (ValueError, "max_new_tokens is -1", lambda: model.stream([1], -1)),
            (ValueError, "sequence is empty", lambda: next(model.sequence(1).stream(1))),
            (ValueError, "no layer 4", lambda: model.layer(4)),
            (ValueError, "x ", lambda: model.layer(0)(x[:, :8])),
            (ValueError, "x ", lambda: model.layer(1)(x.half())),
            (ValueError, "cache|keys", lambda: model.layer(0, capacity=2)(x)),
            (NotImplementedError, "gradient", lambda: model.layer(0)(x.clone().requires_grad_())),
            (ValueError, "dtype is float64", lambda: Qwen35(folder, "cpu", torch.float64)),
            (ValueError, "device is meta", lambda: Qwen35(folder, "meta")),
        ]
        for error, message, call in refusals:
            with pytest.raises(error, match=message):
                call()


@pytest.mark.gpu
def test_results_follow_torchs_current_stream():
    model, ids = Qwen35(checkpoint("real heads")[0], "cuda", torch.bfloat16), tokens(3000)
    want = model(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert all(torch.equal(model(ids), want) for _ in range(5))


@pytest.mark.gpu
def test_a_decode_step_is_one_graph_launch():
    """The profiler gives a kernel the id of the call that launched it."""
    batch = Qwen35(checkpoint("real heads")[0], "cuda", torch.bfloat16).batch(3, 64)
    batch.fork(batch.add([1]))
    batch.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            batch.step()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
    launches = [event.id for event in on_gpu]
    assert len(set(launches)) == 10 < len(launches)


@pytest.mark.gpu
def test_a_decode_step_allocates_nothing():
    driver, pool, peak_attribute = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), 8

    def peak_of(work):
        """The most that the driver's pool lends while `work` runs, over what it had lent."""
        before, after = ctypes.c_uint64(0), ctypes.c_uint64()
        torch.cuda.synchronize()
        assert driver.cuDeviceGetDefaultMemPool(ctypes.byref(pool), 0) == 0
        assert driver.cuMemPoolSetAttribute(pool, peak_attribute, ctypes.byref(before)) == 0
        assert driver.cuMemPoolGetAttribute(pool, peak_attribute, ctypes.byref(before)) == 0
        work()
        torch.cuda.synchronize()
        assert driver.cuMemPoolGetAttribute(pool, peak_attribute, ctypes.byref(after)) == 0
        return after.value - before.value

    model = Qwen35(checkpoint("real heads")[0], "cuda", torch.bfloat16)
    sequence = model.sequence(64)
    sequence.feed([1])
    assert peak_of(lambda: list(sequence.stream(10, stop=[]))) == 0
    assert peak_of(lambda: model.sequence(64)) > 0
