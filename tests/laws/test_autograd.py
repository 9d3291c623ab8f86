"""A gradient is right or an error, and never dropped."""

from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import sennit
from support.checks import assert_same_bits, only
from support.records import each_example

each_with_gradients = each_example(lambda call: call.wrt)


def training(call):
    """The leaves, the outputs that have an incoming gradient, and those gradients."""
    leaves = [call.tensors[name].requires_grad_() for name in call.trained]
    used = {name: d for name, d in call.incoming.items() if d is not None}
    return leaves, list(only(call.outputs(), *used).values()), list(used.values())


def gradients(call, leaves, outputs, incoming, **options):
    found = torch.autograd.grad(outputs, leaves, incoming, **options)
    return {f"d{name}": d for name, d in zip(call.trained, found, strict=True)}


@each_with_gradients
def test_each_input_may_be_the_only_one_with_a_gradient(example, route):
    call = example(route.device)
    call.assert_like("wanted", *(replace(call, wrt=(name,)) for name in call.trained))


@each_example(lambda call: sum(d is not None for d in call.incoming.values()) > 1)
def test_each_output_may_be_the_only_one_that_is_used(example, route):
    whole = example(route.device)
    for name, d in whole.incoming.items():
        call = replace(whole, incoming=dict.fromkeys(whole.incoming) | {name: d})
        want = call.exact()
        got = call.run_poisoned()
        call.assert_close(got, want)
        assert [name for name, x in want.items() if not x.any() and got[name].any()] == []


@each_with_gradients
def test_a_retained_graph_gives_the_same_gradients_twice(example, route):
    call = example(route.device)
    graph = training(call)
    assert_same_bits(*(gradients(call, *graph, retain_graph=True) for _ in range(2)))


@each_with_gradients
def test_a_tensor_that_changed_since_the_forward_is_noticed_or_was_not_needed(example):
    want, noticed = example().run(), []
    for name in (*example().tensors, None):
        call = example()
        graph = training(call)
        call.tensors.get(name, graph[1][0]).detach().add_(1)
        try:
            got = gradients(call, *graph)
        except RuntimeError as error:
            noticed.append(str(error))
        else:
            assert_same_bits(got, only(want, *got))
    assert noticed
    assert all("modified" in message for message in noticed)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@each_example(lambda call: call.compiles)
def test_inference_is_accurate_and_records_nothing(example, mode, route):
    want = example(route.device).without_gradients().exact()
    with mode():
        call = example(route.device)
        for name in call.floats.keys() - call.written:
            call.tensors[name].requires_grad_()
        got = call.outputs()
    assert not any(x.requires_grad for x in got.values())
    call.assert_close(got, only(want, *got))


@pytest.mark.parametrize("reentrant", [False, True])
@each_example(lambda call: call.wrt and not call.written)
def test_checkpointing_repeats_the_forward_and_changes_no_bit(example, reentrant):
    call = example()
    call = replace(
        call, incoming=call.without_gradients().incoming | dict([*call.incoming.items()][:1])
    )
    want, leaves = call.run(), only(call.tensors, *call.trained)

    def forward(*tensors):
        return next(
            iter(call.changed(**dict(zip(leaves, tensors, strict=True))).outputs().values())
        )

    with sennit.trace() as calls:
        out = checkpoint(
            forward, *(x.requires_grad_() for x in leaves.values()), use_reentrant=reentrant
        )
        out.backward(next(iter(call.incoming.values())))
    assert [each.op for each in calls] == [example.name] * 2 + [f"{example.name}_backward"]
    got = {f"d{name}": x.grad for name, x in leaves.items()}
    assert_same_bits(got, only(want, *got))


@each_with_gradients
def test_a_second_derivative_fails_and_does_not_count_as_zero(example):
    call = example()
    leaves, *rest = training(call)
    for gradient in gradients(call, leaves, *rest, create_graph=True).values():
        with pytest.raises(NotImplementedError, match=f"{example.name} has no second derivative"):
            (gradient.square().sum() + leaves[0].sum()).backward(retain_graph=True)


@each_example(lambda call: len(call.trained) > 1)
def test_autograd_refuses_to_mix_libraries(example):
    for name in example().trained:
        call = example(dtype=torch.float32)
        training(call)
        with pytest.raises(TypeError, match=f"{name} has type ndarray"):
            call.changed(**{name: call.tensors[name].detach().numpy()}).forward()


@each_example()
def test_autograd_sees_a_write_in_place_and_only_a_write(example):
    call = example()
    before = {name: x._version for name, x in call.tensors.items()}
    call.forward()
    assert {name for name, x in call.tensors.items() if x._version > before[name]} == {
        *call.written
    }


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@each_example(lambda call: call.compiles)
def test_a_forward_mode_tangent_fails_and_is_not_dropped(example):
    call = example().converted(torch.Tensor.contiguous)
    for name in call.floats.keys() - call.written:
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(call.tensors[name], torch.ones_like(call.tensors[name]))
            with pytest.raises(NotImplementedError, match="forward mode"):
                call.changed(**{name: dual}).forward()


@pytest.mark.parametrize("view", [False, True], ids=["leaf", "view"])
@each_example(lambda call: call.floats.keys() & call.written)
def test_a_leaf_that_requires_a_gradient_is_refused_before_any_write(example, view):
    for name in example().written:
        call, before = example(), example().tensors[name].nan_to_num()
        leaf = call.tensors[name].clone().requires_grad_()
        call = call.changed(**{name: leaf[:] if view else leaf})
        with pytest.raises(ValueError, match=f"^{name} is written in place"):
            call.forward()
        assert torch.equal(leaf.nan_to_num(), before)
        with torch.no_grad():
            call.forward()
        assert not torch.equal(leaf.nan_to_num(), before)


@each_example(lambda call: call.compiles and not call.wrt and not call.no_grad)
def test_a_backward_through_a_function_without_gradients_raises(example):
    with torch.no_grad():
        want = example().outputs()
    for name in example().floats:
        call = example()
        source = call.tensors[name].clone().requires_grad_()
        call = call.changed(**{name: source.clone()})
        got = call.outputs()
        assert_same_bits({n: x.detach() for n, x in got.items()}, want)
        for x in (x for n, x in got.items() if n != "lse" and x.is_floating_point()):
            with pytest.raises(NotImplementedError, match=f"({example.name}|{call.op}).* has no"):
                (x.sum() + source.sum()).backward(retain_graph=True)


def _split_off(pool):
    return pool.split(1)[0].squeeze(0)


@pytest.mark.parametrize(
    "view",
    [lambda pool: pool[0], lambda pool: pool.unbind()[0], _split_off, torch.no_grad(_split_off)],
    ids=["select", "unbind", "split", "no_grad"],
)
@each_example(lambda call: call.compiles and not call.wrt and call.floats.keys() & call.written)
def test_a_backward_through_any_view_that_was_written_raises(example, view):
    call = example()
    first = next(name for name in call.floats if name not in call.written)
    source = call.tensors[first].clone().requires_grad_()
    pools = {name: torch.stack([call.tensors[name]] * 2) for name in call.written}
    views = {name: view(pool) for name, pool in pools.items()}
    for _ in range(2):
        call.changed(**views, **{first: source}).forward()
    for x in (*views.values(), *pools.values()):
        with pytest.raises(NotImplementedError, match=f"{call.op or example.name}.* has no"):
            (x.sum() + source.sum()).backward(retain_graph=True)
