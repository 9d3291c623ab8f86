"""Arrays of NumPy and CuPy get the bits that torch's tensors get."""

import weakref

import numpy as np
import pytest
import torch

import sennit
from support.checks import assert_same_bits, converted, only
from support.records import each_example

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)


def assert_a_library_gets_the_same_bits(library, call, device):
    want = call.to(device).without_gradients().run()
    on_host = call.tensors.keys() & call.from_host
    arrays = call.changed(**converted(call.tensors, library.from_dlpack))
    arrays = arrays.changed(**{name: call.tensors[name].cpu().numpy() for name in on_host})
    got = {name: call.tensors[name] for name in call.written}
    for name, x in arrays.outputs().items():
        assert type(x) is sennit.Tensor or any(x is arrays.arguments[n] for n in call.written)
        assert x.shape == want[name].shape
        if want[name].numel():
            got[name] = torch.from_dlpack(x)
    assert_same_bits({name: x.nan_to_num(7.0) for name, x in got.items()}, only(want, *got))


@each_dtype
@each_example()
def test_numpy_gets_the_bits_that_torch_gets(example, dtype):
    assert_a_library_gets_the_same_bits(np, example(dtype=dtype), "cpu")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:sennit")
@pytest.mark.parametrize("setting", ["", "portable"])
@each_dtype
@each_example()
def test_cupy_gets_the_bits_that_torch_gets(example, dtype, setting, monkeypatch):
    monkeypatch.setenv("SENNIT_ROUTE", setting)
    cupy = pytest.importorskip("cupy")
    assert_a_library_gets_the_same_bits(cupy, example("cuda", dtype=dtype), "cuda")


@pytest.mark.parametrize(
    "convert", [torch.clone, lambda x: x.numpy().copy()], ids=["torch", "numpy"]
)
@each_example()
def test_no_input_is_held_after_a_call(example, convert):
    call = example(dtype=torch.float32)
    names, call = list(call.tensors), call.converted(convert)
    references = [weakref.ref(call.arguments[name]) for name in names]
    call.forward()
    del call
    assert [reference() for reference in references] == [None] * len(names)
