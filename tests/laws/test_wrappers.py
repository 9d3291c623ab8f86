"""A tensor that is not plain memory gives the right result or an error, and is never misread."""

import contextlib
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.utils._pytree import tree_map_only

from support.checks import REFUSALS, assert_same_bits, converted, named
from support.ranks import NCCL, TWO, on_ranks
from support.records import each_example, examples

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """It has no memory of its own, and passes each operator on to the tensor in it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, x):
        layout = {"strides": x.stride(), "storage_offset": 8, "dtype": x.dtype, "device": x.device}
        self = cls._make_wrapper_subclass(cls, x.shape, **layout)
        self.inner = x
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), keywords=None):
        arguments, keywords = tree_map_only(cls, plain, (arguments, keywords or {}))
        return tree_map_only(torch.Tensor, cls, op(*arguments, **keywords))


def plain(x):
    if hasattr(x, "trigger_wait"):
        return x.trigger_wait()
    return x.inner if isinstance(x, Wrapper) else x.to_local() if hasattr(x, "to_local") else x


def each_alone_and_all(call, convert):
    """Copies of the call with one argument converted, with its gradients, and with every tensor."""
    for name in call.tensors:
        copy = call.to(call.device)
        yield copy.changed(**{name: convert(copy.tensors[name])})
    yield replace(call.to(call.device), incoming=converted(call.incoming, convert))
    yield call.to(call.device).converted(convert)


def assert_like_plain(call, convert, refusals=()):
    want = call.to(call.device).run()
    for changed in each_alone_and_all(call, convert):
        with contextlib.suppress(*refusals):
            assert_same_bits(converted(changed.run(), plain), want)


def slice_of_a_collective(x):
    """Its data pointer is its offset, counted from null."""
    return collectives.AsyncCollectiveTensor(torch.stack([x, x]))[1]


@named({"subclass": lambda x: x.as_subclass(Subclass), "collective": slice_of_a_collective})
@each_example()
def test_subclasses_and_results_of_collectives_work(example, case, device):
    assert_like_plain(example(device).converted(torch.Tensor.contiguous), case)


@each_example()
def test_other_wrappers_work_or_are_refused(example, device):
    assert_like_plain(example(device), Wrapper, REFUSALS)


@on_ranks(TWO, NCCL)
def test_real_collectives_work_and_dtensors_work_or_are_refused(device):
    from torch.distributed.tensor import DTensor, init_device_mesh

    def gathered(x):
        return collectives.all_gather_tensor(torch.stack([x, x]), 0, dist.group.WORLD)[-1]

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for example in examples():
        call = example(device).converted(torch.Tensor.contiguous)
        want = call.to(device).run()
        assert_same_bits(converted(call.converted(gathered).run(), plain), want)
        assert_like_plain(call, lambda x: DTensor.from_local(x, mesh), (*REFUSALS, RuntimeError))


@each_example()
def test_a_tensor_of_implicit_zeros_is_read_as_zeros(example, device):
    def implicit(x):
        return torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)

    def explicit(x):
        return x.new_zeros(x.shape)

    def run(zeros, name):
        call = example(device)
        if name is None:
            return replace(call, incoming=converted(call.incoming, zeros)).run()
        return call.changed(**{name: zeros(call.tensors[name])}).run()

    call = example(device)
    for name in (*(name for name in call.floats if name not in call.written), None):
        assert_same_bits(run(implicit, name), run(explicit, name))
    for name in call.written:
        with pytest.raises((ValueError, RuntimeError), match=f"{name}|immutable"):
            run(implicit, name)


@each_example(lambda call: call.compiles)
def test_meta_tensors_give_the_shapes_and_dtypes_of_results_and_gradients(example):
    got, want = example().to("meta").run(), example().run()
    assert all(x.is_meta for x in got.values())
    assert {n: (x.shape, x.dtype) for n, x in got.items()} == {
        n: (x.shape, x.dtype) for n, x in want.items()
    }


def freed(x):
    """As FSDP leaves a parameter between its uses."""
    x = torch.stack([x, x])[1]
    x.untyped_storage().resize_(0)
    return x


@named({"meta": lambda x: x.to("meta"), "freed": freed})
@each_example()
def test_a_tensor_without_memory_among_real_ones_is_refused(example, case, device):
    call = example(device)
    for name, x in call.tensors.items():
        if len(call.tensors) == 1 and case(x).is_meta:
            continue  # That is a call on meta.
        with pytest.raises(REFUSALS, match=rf"\b{name}\b|on meta|cannot be traced"):
            call.changed(**{name: case(x)}).forward()


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x]))[1],
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[0],
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@each_example(lambda call: not call.written)
def test_the_transforms_of_torch_func_work_or_are_refused(example, transform):
    def first_output(name):
        return lambda x: next(iter(call.changed(**{name: x}).outputs().values()))

    call = example()
    for name, x in call.floats.items():
        with contextlib.suppress(*REFUSALS):
            assert torch.equal(transform(first_output(name), x), first_output(name)(x))
