"""Every public function under torch.compile, and the operators that it goes through."""

import functools
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils import checkpoint

import sennit
import sennit.operators
from sennit._core import dynamo
from support.checks import assert_same_bits, laid_out, only, poisoned_allocations
from support.records import Example, each_example, examples
from support.tracing import WHOLE_GRAPHS, compiled, needs_whole_graphs, operator_calls

pytestmark = pytest.mark.filterwarnings(
    "error:a compiled graph has too little room", "ignore:sennit runs .* on the slower"
)
each_compiled = each_example(lambda call: call.compiles)


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def assert_like_eager(function, call):
    got = replace(call.to(call.device), function=function).run_poisoned()
    assert_same_bits(got, call.run())


@each_compiled
def test_one_graph_serves_every_length(example, device):
    backend = "aot_eager" if device == "cpu" else "inductor"
    function = compiled(example(device), backend, dynamic=True).function
    with torch._dynamo.config.patch(specialize_float=True):
        assert_like_eager(function, example(device, tokens=403))
        with torch.compiler.set_stance("fail_on_recompile" if WHOLE_GRAPHS else "default"):
            assert_like_eager(function, example(device, tokens=70))


@functools.cache
def first_calls(device):
    """By name, the arguments of each operator's first call."""
    every = (operator_calls(each(device)) for each in examples(lambda call: call.compiles))
    calls = {op.name(): arguments for some in every for op, arguments in some.items()}
    calls = {name.removeprefix("sennit::"): arguments for name, arguments in calls.items()}
    # These are taken apart before a mode sees them.
    for name in ("chunk_delta_rule", "ssd_scan", "ssd_packed_scan"):
        *call, _, route_setting = calls[f"{name}_forward"]
        calls[name] = (*call, route_setting)
    calls["packing"] = (torch.tensor([0, 2, 6], device=device), 2, 3)
    x = torch.ones(3, 2, device=device, requires_grad=True)
    operands = x, x + 1, None, torch.arange(3, device=device), torch.ones((), device=device)
    head = *operands, -100, 0.0, 1.0, None, True, x.dtype
    states = torch.ones(1, 2, 3, 8, 8, device=device)
    calls["carry_states"] = (states, states + 1, states[:, 0] + 2, None, False, True, True)
    calls["linear"] = (x.detach(), x.detach() + 1, None, None, None, False)
    calls["rescale"] = (torch.full((1,), 0.5, device=device), torch.ones(3, 8, device=device))
    calls["linear_head"] = (*head, True, False, [True, True, False])
    calls["linear_head_backward"] = (*head, x.new_ones(3), None, [True, True, False])
    return calls | {"without_backward": (x.detach(), [x.detach()], "none")}


def registered():
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name.removeprefix("sennit::") for name in names if name.startswith("sennit::"))


@pytest.mark.parametrize("name", sorted({*registered()} - {"refuse_backward"}))
def test_opcheck(name, device):
    """`refuse_backward` does nothing but raise, and is the backward of `without_backward`."""
    assert name in first_calls(device), "no record has a form that reaches this operator"
    has_gradient = not name.endswith("_backward")
    arguments = [
        x.detach().requires_grad_(x.requires_grad and has_gradient) if torch.is_tensor(x) else x
        for x in first_calls(device)[name]
    ]
    # opcheck compares tapes too, whose gaps are otherwise whatever the allocator left there.
    with poisoned_allocations():
        torch.library.opcheck(getattr(torch.ops.sennit, name).default, arguments)


@each_compiled
def test_fake_results_have_the_shapes_dtypes_and_strides_of_real_ones(example, device):
    def described(results):
        return {
            name: (
                x.dtype,
                x.device,
                [(n, s * (n > 1)) for n, s in zip(x.shape, x.stride(), strict=True)],
            )
            for name, x in results.items()
            if name not in call.written
        }

    for layout in ("aligned slice", "tokens before batch", "channels not last"):
        call = example(device)
        call = call.converted(functools.partial(laid_out, layout=layout)).changed(
            **only(call.tensors, *call.written, *call.dense_rows)
        )
        with FakeTensorMode() as mode:
            got = described(call.converted(mode.from_tensor).run())
        assert got == described(call.run()), layout


def test_eager_calls_stay_out_of_the_dispatcher():
    calls = [example() for example in examples()]
    with torch.profiler.profile() as profile:
        for call in calls:
            call.run()
    assert not [event for event in profile.events() if event.name.startswith("sennit::")]


@needs_whole_graphs
def test_the_first_call_may_be_compiled_and_stays_so(monkeypatch):
    monkeypatch.delitem(vars(dynamo), "is_compiling", raising=False)
    x = torch.linspace(-2, 2, 8)
    step = torch.compile(sennit.swiglu, backend="eager", fullgraph=True)
    first, eager = step(x, x), sennit.swiglu(x, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(step(x, x), eager)
    assert torch.equal(first, eager)


@needs_whole_graphs
def test_the_default_mode_has_no_graph_break_and_follows_the_route_setting(monkeypatch):
    counter, call = (
        CompileCounterWithBackend("aot_eager"),
        Example("mamba_chunk_scan_combined", "packed")(),
    )
    function = torch.compile(call.function, backend=counter)
    for graphs, setting in enumerate(["", "portable"], start=1):
        monkeypatch.setenv("SENNIT_ROUTE", setting)
        assert_like_eager(function, call)
        assert counter.frame_count == graphs

    call.tensors["x"].requires_grad_()
    out = function(**call.arguments)
    monkeypatch.setenv("SENNIT_ROUTE", "")
    with pytest.raises(RuntimeError, match="keep it the same until the backward has run"):
        out.sum().backward()


@pytest.mark.parametrize("rank", [4, 3, 1])
def test_a_bad_call_raises_the_error_of_an_eager_one(rank):
    call = Example("chunk_kda", "dense")().changed(v=torch.ones([2, 70, 3, 16][:rank]))
    call.tensors["q"].requires_grad_()
    with pytest.raises(ValueError, match=r"^v has") as eager:
        call.forward()
    with pytest.raises(ValueError, match=r"^v has") as traced:
        compiled(call, dynamic=True).forward()
    assert str(traced.value) == str(eager.value)


def test_absent_inputs_and_an_unused_output_compile(device):
    def final_state(q, k, v):
        options = {"output_final_state": True, "state_v_first": 1, "use_qk_l2norm_in_kernel": True}
        return sennit.chunk_kda(q, k, v[..., :8], None, None, **options)[1]

    call = Example("chunk_kda", "dense")(device)
    incoming = {"final_state": call.incoming["final_state"][:, :, :8]}
    call = replace(
        call,
        function=final_state,
        arguments=only(call.tensors, *"qkv"),
        incoming=incoming,
        wrt=("v",),
    )
    assert_like_eager(compiled(call, dynamic=True).function, call)


def test_a_size_that_depends_on_offsets_compiles(device):
    call = Example("chunk_gated_delta_rule", "packed")(device).changed(
        return_intermediate_states=True
    )
    call = replace(call, incoming=dict.fromkeys(("o", "final_state", "states")))
    with torch.no_grad():
        assert_like_eager(compiled(call, dynamic=True).function, call)


def test_an_exported_program_takes_any_length():
    class Scan(torch.nn.Module):
        def forward(self, x, dt, A, B, C):
            return sennit.mamba_chunk_scan_combined(x, dt, A, B, C, 64)

    def scan(tokens):
        call = Example("mamba_chunk_scan_combined", "dense")(tokens=tokens)
        arguments = only(call.tensors, "x", "dt", "A", "B", "C")
        return replace(
            call, function=Scan(), arguments=arguments, incoming=only(call.incoming, "out")
        )

    rows = {1: torch.export.Dim("length", min=2, max=4096)}
    shapes = (rows, rows, None, rows, rows)
    program = torch.export.export(Scan(), (), scan(20).arguments, dynamic_shapes=shapes)
    assert_like_eager(program.module(), scan(90))


def test_the_operators_to_keep_have_their_documented_names():
    trained = examples(lambda call: call.wrt)
    names = {next(iter(operator_calls(example()))).name() for example in trained}
    documented = "chunk_delta_rule_forward", "ssd_scan_forward", "causal_conv1d", "rms_norm"
    documented += "attention", "varlen_attention", "multihead_attention"
    assert names >= {f"sennit::{name}" for name in documented}


@each_example(lambda call: call.wrt and not call.written)
def test_selective_checkpointing_can_keep_an_operator(example):
    call = example()
    forward, *_ = operator_calls(call)
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [forward])
    function = functools.partial(
        checkpoint.checkpoint, call.function, use_reentrant=False, context_fn=contexts
    )
    with sennit.trace() as calls:
        got = replace(call, function=function).run()
    assert [each.op.endswith("_backward") for each in calls] == [False, True]
    assert_same_bits(got, call.run())


@each_example(lambda call: call.compiles and not call.wrt and not call.no_grad)
def test_a_missing_backward_raises_only_when_it_runs(example):
    call = example()
    next(x for name, x in call.floats.items() if name not in call.written).requires_grad_()

    def first_result(call):
        """A function that returns nothing fills `out`."""
        results = call.outputs() or {"out": call.tensors["out"]}
        return next(x for x in results.values() if x.is_floating_point())

    out, want = first_result(compiled(call)), first_result(example())
    assert torch.equal(out, want)
    with pytest.raises(NotImplementedError, match="has no"):
        out.sum().backward()
