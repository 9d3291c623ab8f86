"""A block repeats the calls of its first run, and gives what its Python would have given."""

import functools
import weakref

import peft
import pytest
import torch

import sennit
from hf.cases import patched, tokens, train
from sennit import _native
from sennit._blocks.block import Block
from sennit._blocks.values import bind
from sennit._core import graphs
from sennit._core.replay import replayed
from support.checks import assert_within

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")
replays = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"),
    reason="before torch 2.10, blocks always run their Python",
)


def counted(body):
    def function(tensors):
        function.runs += 1
        return "facts", body(*tensors)

    function.runs = 0
    return function


def check(body, draws, runs):
    function = counted(body)
    for tensors in draws:
        facts, got = replayed(function, tuple(tensors))
        assert facts == "facts"
        torch.testing.assert_close(list(got), list(body(*tensors)), rtol=0, atol=0)
    assert function.runs == runs


def random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gated(x, y):
    out = x.new_empty(4, 16).zero_()
    bind("swiglu").forward({"x": x[:, 8:], "y": y.T}, {"out": out[:, :8]})
    return out[1:], torch.cat([out, x]).sum(0), None


@replays
def test_later_runs_take_new_tensors_at_any_offset_and_no_python():
    draws = [(random(9, 16, seed=i)[i : i + 4], random(8, 4, seed=i)) for i in range(3)]
    check(gated, draws, runs=1)


@replays
def test_other_strides_are_recorded_anew():
    x = random(4, 16, seed=0)
    check(gated, 2 * [(x, random(8, 4, seed=1)), (x, random(4, 8, seed=2).T)], runs=2)


@replays
def test_a_tensor_that_is_given_twice_is_not_taken_for_one_argument():
    x, y = random(2, 8, seed=0)
    check(lambda a, b: [a - 2 * b], [(x, x), (x, y), (y, x), (y, y)], runs=2)


OUTSIDE = torch.zeros(8)
UNREPEATABLE = {
    "a value": lambda x: [x * x[0].item()],
    "a shape from values": lambda x: [x.new_ones(len(x.clamp(min=0).nonzero()))],
    "a tensor from outside": lambda x: [x + OUTSIDE],
    "another dtype's view": lambda x: [x.view(torch.int32)[1:]],
    "an offset in the storage": lambda x: [x.as_strided([4], [1], 0).clone()],
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_cannot_be_repeated_stays_in_python(name):
    check(UNREPEATABLE[name], [[x] for x in random(3, 8, seed=0)], runs=3)


@replays
def test_a_program_keeps_no_tensor_and_no_result_is_overwritten():
    function, inputs = counted(lambda x: [x + 1]), [torch.full([8], float(i)) for i in range(3)]
    results = [replayed(function, (x,))[1][0] for x in inputs]
    assert [x[0].item() for x in results] == [1, 2, 3]
    references = [weakref.ref(x) for x in inputs + results]
    del inputs, results
    assert function.runs == 1
    assert all(each() is None for each in references)


@replays
def test_a_window_must_fit_its_tensor():
    x = torch.zeros(8)
    window = _native.window(0, x.data_ptr(), x[4:])
    with pytest.raises(ValueError, match="does not fit"):
        window.tensor([x[:7], None])


def test_an_error_in_the_first_run_ends_the_recording():
    with pytest.raises(ValueError, match="shape"):
        replayed(counted(gated), (random(4, 16, seed=0), random(7, 4, seed=0)))
    assert not torch._C._len_torch_dispatch_stack()
    assert _native.observe(None) is None


@replays
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rank", [0, 8])
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_models_later_steps_equal_its_blocks_python(name, rank, device, monkeypatch):
    model = patched(name, device).bfloat16()
    if rank:
        targets = ["up_proj", "down_proj", "q_proj", "in_proj_z", "v_proj"]
        config = peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)

    def step(ids):
        with sennit.trace() as calls:
            return train(model, ids, use_cache=False), [call.op for call in calls]

    ids = tokens(2, 24, device)
    first, _ = step(ids)
    with monkeypatch.context() as patch:
        for method in "forward", "finish", "backward":
            patch.setattr(Block, method, None)
        other, calls = step(ids.flip(1))
        torch.testing.assert_close(step(ids)[0], first, rtol=0, atol=0)
    monkeypatch.setattr(_native, "layouts", lambda _: None)
    want, its_calls = step(ids.flip(1))
    assert calls == its_calls
    # On a GPU the library may choose other kernels for torch's products than for ours.
    assert_within(other, want, dict.fromkeys(want, 2e-2 if device == "cuda" else 0))


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_graphs_follow_new_tokens_and_weights_and_overwrite_nothing(name, checkpoints, monkeypatch):
    def steps():
        model, found, kept = patched(name, "cuda").bfloat16().train(), [], []
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for i in range(12):
            ids = tokens(2, 24).roll(i, 1).cuda()
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            found.append([p.grad.cpu() for p in model.parameters() if p.grad is not None])
            for p in model.parameters():
                p.data.mul_(0.99)
            if i == 9:  # These stay where a graph has written.
                kept = [p.grad for p in model.parameters() if p.grad is not None]
            model.zero_grad()
        torch.testing.assert_close([x.cpu() for x in kept], found[9], rtol=0, atol=0)
        return found

    launched, capture = [], graphs._capture

    def counting(*arguments):
        launch = capture(*arguments)
        return lambda: launched.append(launch())

    monkeypatch.setattr(graphs, "_placement", functools.cache(graphs._Placement))
    monkeypatch.setattr(graphs, "_capture", counting)
    got = steps()
    assert len(launched) > 4
    monkeypatch.setattr(graphs, "_MOST_BYTES", -1)
    torch.testing.assert_close(got, steps(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("transposed", [(), (0,), (1,), (0, 1)])
def test_the_librarys_product_takes_slices_transposes_and_scales(transposed, dtype):
    def matrix(i, rows, columns):
        whole = random(96, 96, seed=i).mul(2).round().to("cuda", dtype)
        return (whole.T if i in transposed else whole)[8 : 8 + rows, 16 : 16 + columns]

    a, b, out = matrix(0, 24, 56), matrix(1, 56, 40), matrix(2, 24, 40)
    want = 2 * a.double() @ b.double() + 0.5 * out.double()
    _native.multiply(out, a, b, (2, 0.5), None)
    assert torch.equal(out, want.to(dtype))
    with pytest.raises(ValueError, match="cannot multiply"):
        _native.multiply(out[:, ::2], a, b[:, ::2], (1, 0), None)
