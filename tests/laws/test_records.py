"""Every operation has a record, and each of its forms is right on every route."""

import pytest
import torch

import sennit
from sennit import ssd_chunk_state
from sennit._core.signature import DECLARED
from support.checks import assert_same_bits
from support.records import each_example, examples, records
from support.tracing import operator_calls


def test_every_public_function_has_a_record():
    public = [
        getattr(module, name) for module in (sennit, ssd_chunk_state) for name in module.__all__
    ]
    functions = {each.__name__ for each in public if callable(each)}
    functions |= {f"serving.{name}" for name in sennit.serving.__all__}
    functions -= {"linear_cross_entropy", "mlp"}  # torch's products around a recorded operation
    functions -= {name for name in functions if "kvpacked" in name}  # views for attention
    functions -= {"batch_invariant"}
    assert functions - records().keys() == {"FlashAttentionGrads", "Tensor", "synchronize", "trace"}


@each_example()
def test_results_are_accurate_and_leave_no_memory_unwritten(example, route):
    call = example(route.device)
    want = call.exact()
    got = call.run_poisoned()
    call.assert_close(got, want)
    for name in call.trained:
        assert got[f"d{name}"].dtype == call.tensors[name].dtype, name


@each_example(lambda call: call.compiles)
def test_a_trace_names_each_pass(example, route):
    call = example(route.device)
    call.run()
    passes = [call.op or example.name, *[f"{example.name}_backward"] * bool(call.wrt)]
    assert [each.op for each in route.calls] == passes
    assert all(isinstance(each.reason, str) and each.reason for each in route.calls)


@each_example()
def test_another_seed_changes_values_and_no_shape_or_option(example):
    """The laws of streams, graphs and tracers rest on this."""
    call = example(tokens=200)
    before = call.to("cpu").run()
    for seed in (1, 2):
        other = example(tokens=200, seed=seed)
        call.load(other)
        got = call.run()
        assert_same_bits(got, other.run())
        assert not all(torch.equal(got[name], x) for name, x in before.items())


# Only the layers, the scans across ranks and the head's eager backward call these.
INNER = {"carry_states", "linear", "packing", "rescale"}


def test_every_declared_operation_is_reached_by_a_record():
    every = (operator_calls(example()) for example in examples(lambda call: call.compiles))
    reached = {op.name().removeprefix("sennit::") for calls in every for op in calls}
    declared = {name + "_forward" * each.has_tape for name, each in DECLARED.items()}
    assert declared - reached == INNER


@pytest.mark.parametrize("name", [name for name in DECLARED if name not in INNER])
def test_a_function_passes_each_tensor_in_its_declared_place(name):
    """Arguments go by position, so two of one shape could change places unnoticed."""
    signature, checked = DECLARED[name], 0
    for example in examples(lambda call: call.compiles):
        call = example().without_gradients()
        for op, passed in operator_calls(call).items():
            if op.name().removeprefix("sennit::").removesuffix("_forward") == name:
                for field, x in zip(signature.arguments, passed, strict=False):
                    if field.label in call.tensors and x is not None:
                        assert x.data_ptr() == call.tensors[field.label].data_ptr(), field.label
                        checked += 1
    assert checked
