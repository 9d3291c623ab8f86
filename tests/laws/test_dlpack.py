"""Tensors of any library go in, and results come back with the right owner and stream."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch

import sennit
from ops.delta_rule.cases import INPUTS, Case, run
from support.checks import assert_same_bits, converted, moved, run_python
from support.ranks import in_a_new_process

CASE = Case(lengths=(5, 0, 9), heads=2, K=16, V=24, dtype=torch.float32)

# Tiny heads keep these tests quick, and on a GPU they take the portable route.
pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


def numpy_arguments():
    return converted(CASE.make()[0], torch.Tensor.numpy)


def as_torch(results):
    return dict(zip(("o", "final_state"), map(torch.from_dlpack, results), strict=True))


class Producer:
    """Another library's tensor, which has nothing but the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def read_only(x):
    return np.broadcast_to(x.numpy(), x.shape)


def reversed_in_memory(x):
    return np.flip(np.flip(x.numpy()).copy())


PRODUCERS = {
    "read-only": read_only,
    "negative strides": reversed_in_memory,
    "column-major": lambda x: np.asfortranarray(x.numpy()),
    "versioned capsule": lambda x: Producer(x.numpy()),
    "legacy capsule": lambda x: LegacyProducer(x.numpy()),
}


@pytest.mark.parametrize("function", [sennit.chunk_kda, sennit.fused_recurrent_kda])
@pytest.mark.parametrize("convert", PRODUCERS.values(), ids=PRODUCERS)
def test_any_producer_gets_the_bits_that_torch_gets(convert, function):
    arguments = CASE.make()[0]
    results = function(**converted(arguments, convert))
    assert all(type(x) is sennit.Tensor for x in results)
    assert_same_bits(as_torch(results), run(arguments, function=function))


def test_the_library_of_q_gets_the_results():
    arguments, arrays = CASE.make()[0], numpy_arguments()
    o, state = sennit.chunk_kda(**arrays | {"q": arguments["q"]})
    assert_same_bits({"o": o, "final_state": state}, run(arguments))
    results = sennit.chunk_kda(**arguments | {"q": arrays["q"]})
    assert type(results[0]) is sennit.Tensor
    assert_same_bits(as_torch(results), run(arguments))


def test_a_result_describes_itself():
    o, _ = sennit.chunk_kda(**numpy_arguments())
    assert (o.shape, o.dtype, o.device) == ((1, 14, 2, 24), "float32", "cpu")
    assert o.__dlpack_device__() == (1, 0)
    assert repr(o) == "sennit.Tensor(shape=(1, 14, 2, 24), dtype=float32, device=cpu)"


def test_consumers_share_a_result_and_keep_it_alive():
    want = run(CASE.make()[0])["o"]
    o, _ = sennit.chunk_kda(**numpy_arguments())
    array, plain = np.from_dlpack(o), np.asarray(o)
    tensor, legacy = torch.from_dlpack(o), torch.from_dlpack(o.__dlpack__())
    assert array.ctypes.data == plain.ctypes.data == tensor.data_ptr() == legacy.data_ptr()
    assert np.array(o).ctypes.data != array.ctypes.data or np.__version__ < "2"
    o.__dlpack__(max_version=(1, 0))  # never consumed
    del o, plain, tensor, legacy
    gc.collect()
    sennit.chunk_kda(**numpy_arguments() | {"scale": 0.0})  # would reuse the memory if it were free
    np.testing.assert_array_equal(array, want)


def test_a_result_is_copied_on_request():
    o, _ = sennit.chunk_kda(**numpy_arguments())
    shared, copied = torch.from_dlpack(o), torch.from_dlpack(o.__dlpack__(copy=True))
    assert torch.equal(shared, copied)
    assert shared.data_ptr() != copied.data_ptr()
    with pytest.raises(BufferError, match="to no other device"):
        o.__dlpack__(dl_device=(2, 0))


def test_an_empty_result_is_exported():
    x, weight = np.ones((0, 8), np.float32), np.ones(8, np.float32)
    out = sennit.rmsnorm_fn(x, weight, None)
    assert np.from_dlpack(out).shape == torch.from_dlpack(out).shape == x.shape
    assert sennit.rmsnorm_fn(out, weight, None).shape == x.shape


def test_a_result_is_an_input_and_a_pool():
    arguments, arrays = CASE.make()[0], numpy_arguments()
    want = sennit.fused_recurrent_kda(
        **arguments | {"initial_state": sennit.chunk_kda(**arguments)[1]}
    )
    _, state = sennit.chunk_kda(**arrays)
    results = sennit.fused_recurrent_kda(
        **arrays | {"initial_state": state}, inplace_final_state=True
    )
    assert results[1] is state
    assert_same_bits(as_torch(results), as_torch(want))


@pytest.mark.parametrize("convert", [torch.clone, lambda x: x.numpy().copy()])
def test_no_input_is_held_after_a_refusal(convert):
    arguments = converted(CASE.make()[0], convert)
    references = [weakref.ref(arguments[name]) for name in INPUTS]
    with pytest.raises(ValueError, match="lower_bound"):
        sennit.chunk_kda(**arguments | {"lower_bound": 1.0})
    del arguments
    gc.collect()
    assert not any(reference() is not None for reference in references)


class OnAnotherKindOfDevice(Producer):
    def __dlpack_device__(self):
        return (10, 0)


class NoCapsule(Producer):
    def __dlpack__(self, **keywords):
        return 7


UNREADABLE = {
    "sparse": lambda x: x.to_sparse(),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "objects": lambda x: x.numpy().astype(object),
    "swapped bytes": lambda x: x.numpy().astype(x.numpy().dtype.newbyteorder()),
    "rank 6": lambda x: x[None, None],
    "rank 12": lambda x: x[(None,) * 8],
    "another kind of device": lambda x: OnAnotherKindOfDevice(x.numpy()),
    "no capsule": lambda x: NoCapsule(x.numpy()),
}


@pytest.mark.parametrize("spoil", UNREADABLE.values(), ids=UNREADABLE)
def test_a_tensor_that_cannot_be_borrowed_is_named(spoil):
    arguments = CASE.make()[0]
    with pytest.raises(ValueError, match=r"^q\b"):
        sennit.chunk_kda(**arguments | {"q": spoil(arguments["q"])})


@pytest.mark.parametrize("name", ["scale", "lower_bound"])
@pytest.mark.parametrize(
    "value", ["-1", torch.tensor(-1.0, requires_grad=True)], ids=["str", "tensor"]
)
def test_a_number_must_be_one(name, value):
    with pytest.raises(TypeError, match=f"^{name} has type"):
        sennit.chunk_kda(**CASE.make()[0] | {name: value})


def test_results_for_torch_are_its_own(device):
    o, _ = sennit.chunk_kda(**CASE.make(device)[0])
    assert type(o) is torch.Tensor
    assert o.untyped_storage().resizable()


def test_numpy_needs_no_torch():
    run_python(
        "import numpy as np, sennit\n"
        "x = np.ones((1, 1, 1, 16), np.float32)\n"
        "o, _ = sennit.chunk_kda(x, x, x, None, None)\n"
        "assert (np.from_dlpack(o) == 4).all() and 'torch' not in sys.modules"
    )


def without_the_exchange_table(device):
    torch.Tensor.__dlpack_c_exchange_api__ = None
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        return moved(run(*CASE.make(device)), "cpu")


def test_torch_works_without_its_exchange_table(device):
    """Torch has no table before 2.10. The extension looks for it once."""
    got = in_a_new_process(without_the_exchange_table, device, device=device)
    assert_same_bits(moved(got, device), run(*CASE.make(device)))


def stall(stream):
    """Keeps a stream busy for about 0.1 s, so that work on the wrong stream overtakes it."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.gpu
def test_cupy_takes_the_results_back(cupy):
    arguments = CASE.make("cuda")[0]
    results = sennit.chunk_kda(**converted(arguments, cupy.from_dlpack))
    assert results[0].device == f"cuda:{torch.cuda.current_device()}"
    assert_same_bits(as_torch(map(cupy.from_dlpack, results)), run(arguments))


@pytest.mark.gpu
def test_a_result_on_a_gpu_is_copied_there_or_to_the_cpu(cupy):
    o, _ = sennit.chunk_kda(**converted(CASE.make("cuda")[0], cupy.from_dlpack))
    shared, copied = torch.from_dlpack(o), torch.from_dlpack(o.__dlpack__(copy=True))
    assert torch.equal(shared, copied)
    assert shared.data_ptr() != copied.data_ptr()
    assert torch.equal(shared.cpu(), torch.from_dlpack(o.__dlpack__(dl_device=(1, 0))))
    with pytest.raises(BufferError, match="without a copy"):
        o.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="stream is -2"):
        o.__dlpack__(stream=-2)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda x: x, Producer], ids=["cupy", "unknown library"])
def test_work_waits_for_the_producer_and_the_consumer_for_the_work(cupy, wrap):
    arguments = CASE.make("cuda")[0]
    want = run(arguments)
    arrays = converted(arguments, cupy.from_dlpack)
    v, late_v = arrays["v"], cupy.zeros_like(arrays["v"])
    sennit.chunk_kda(**arrays | {"v": late_v})  # the first allocation may synchronise
    torch.cuda.synchronize()

    producer = cupy.cuda.Stream(non_blocking=True)
    with producer:
        stall(torch.cuda.ExternalStream(producer.ptr))
        late_v.data.copy_from_device_async(v.data, v.nbytes, producer)
        inputs = {n: wrap(x) if hasattr(x, "__dlpack__") else x for n, x in arrays.items()}
        results = sennit.chunk_kda(**inputs | {"v": wrap(late_v)})
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_bits(as_torch(results), want)


@pytest.mark.gpu
def test_a_result_outlives_the_name_of_its_stream(cupy):
    arguments = CASE.make("cuda")[0]
    arrays = converted(arguments, cupy.from_dlpack)
    with cupy.cuda.Stream():
        results = sennit.chunk_kda(**arrays)
    gc.collect()
    assert_same_bits(as_torch(results), run(arguments))


@pytest.mark.gpu
def test_a_result_is_not_freed_under_its_consumers_stream():
    x, weight = torch.ones(64, 1024, device="cuda"), torch.ones(1024, device="cuda")
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        kept = torch.empty_like(x)
        out = torch.from_dlpack(sennit.rmsnorm_fn(Producer(x), weight, None, eps=0.0))
        stall(side)
        kept.copy_(out)
        del out
    sennit.rmsnorm_fn(Producer(-x), weight, None)
    side.synchronize()
    assert (kept > 0).all()


@pytest.mark.gpu
def test_an_input_is_not_freed_under_the_calls_stream():
    side = torch.cuda.Stream()
    x, weight = torch.ones(64, 1024, device="cuda"), torch.ones(1024, device="cuda")
    sennit.rmsnorm_fn(x, weight, None)
    address = weight.data_ptr()
    with torch.cuda.stream(side):
        stall(side)
        out = sennit.rmsnorm_fn(x, Producer(weight), None)
    del weight
    others = [torch.zeros(1024, device="cuda") for _ in range(100)]
    assert address not in [each.data_ptr() for each in others]
    side.synchronize()
    assert (out > 0).all()
