"""Every public function under torch.compile, and the operators that it goes through."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import sennit
import sennit.operators
from laws.traced_cases import CASES, Maker, fused, run, tensors
from support.checks import assert_same_bits, poisoned_allocations

pytestmark = pytest.mark.filterwarnings(
    "error:a compiled graph has too little room", "ignore:sennit runs .* on the slower"
)
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_like_eager(function, name, device, length):
    eager, inputs = CASES[name]
    with poisoned_allocations():
        got = run(function, inputs(Maker(device, length)))
    assert_same_bits(got, run(eager, inputs(Maker(device, length))))


@each_case
def test_one_graph_serves_every_length(name, device):
    backend = "aot_eager" if device == "cpu" else "inductor"
    function = compiled(CASES[name][0], backend, dynamic=True)
    assert_like_eager(function, name, device, 70)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(function, name, device, 203)


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "sennit":
            self.calls.setdefault(op.name().removeprefix("sennit::"), arguments)
        return op(*arguments, **keywords or {})


@functools.cache
def operator_calls(device):
    with Recorder() as recorder:
        for function, inputs in CASES.values():
            run(function, inputs(Maker(device, 20)))
    calls = recorder.calls
    # These two are taken apart before a mode sees them.
    for name in ("chunk_delta_rule", "ssd_scan"):
        *call, _, route_setting = calls[f"{name}_forward"]
        calls[name] = (*call, route_setting)
    x = Maker(device, 1)(3, 2, grad=True)
    return calls | {"without_backward": (x.detach(), [x], "none"), "refuse_backward": (x, "none")}


def registered():
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name.removeprefix("sennit::") for name in names if name.startswith("sennit::"))


@pytest.mark.parametrize("name", sorted({*registered()} - {"refuse_backward"}))
def test_opcheck(name, device):
    """`refuse_backward` does nothing but raise, and is the backward of `without_backward`."""
    has_gradient = not name.endswith("_backward")
    arguments = [
        x.detach().requires_grad_(x.requires_grad and has_gradient) if torch.is_tensor(x) else x
        for x in operator_calls(device)[name]
    ]
    if name == "without_backward":
        arguments[1] = [x.detach() for x in arguments[1]]
    # opcheck compares tapes too, whose gaps are otherwise whatever the allocator left there.
    with poisoned_allocations():
        torch.library.opcheck(getattr(torch.ops.sennit, name).default, arguments)


def test_eager_calls_stay_out_of_the_dispatcher():
    function, inputs = CASES["kda"]
    with torch.profiler.profile() as profile:
        run(function, inputs(Maker("cpu", 20)))
    assert not [event for event in profile.events() if event.name.startswith("sennit::")]


def test_the_default_mode_has_no_graph_break_and_follows_the_route_setting(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(CASES["packed_mamba"][0], backend=counter)
    for graphs, setting in enumerate(["", "portable"], start=1):
        monkeypatch.setenv("SENNIT_ROUTE", setting)
        assert_like_eager(function, "packed_mamba", "cpu", 20)
        assert counter.frame_count == graphs

    out = function(*CASES["packed_mamba"][1](Maker("cpu", 20)))
    monkeypatch.setenv("SENNIT_ROUTE", "")
    with pytest.raises(RuntimeError, match="keep it the same until the backward has run"):
        out.sum().backward()


@pytest.mark.parametrize("rank", [4, 3, 1])
def test_a_bad_call_raises_the_error_of_an_eager_one(rank):
    inputs = list(Maker("cpu", 20).delta_rule(2, False, grad=True))
    inputs[2] = torch.ones([2, 20, 3, 16][:rank])
    function = functools.partial(fused, sennit.chunk_kda, output_final_state=True)
    with pytest.raises(ValueError, match=r"^v has") as eager:
        function(*inputs)
    with pytest.raises(ValueError, match=r"^v has") as traced:
        compiled(function, dynamic=True)(*inputs)
    assert str(traced.value) == str(eager.value)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("recurrent_kda", 3),
        ("recurrent_gated_delta_rule_in_a_pool", 2),
        ("mamba_with_varlen_states", 2),
        ("attention_with_cache", 3),
    ],
)
def test_a_missing_backward_raises_only_when_it_runs(name, source):
    function, make = CASES[name]
    inputs = make(Maker("cpu", 20))
    inputs[source].requires_grad_()
    out = tensors(compiled(function)(*inputs))[0]
    assert torch.equal(out, tensors(function(*make(Maker("cpu", 20))))[0])
    with pytest.raises(NotImplementedError, match="has no backward"):
        out.sum().backward()


def test_an_exported_program_takes_any_length():
    class Scan(torch.nn.Module):
        def forward(self, x, dt, A, B, C):
            return sennit.mamba_chunk_scan_combined(x, dt, A, B, C, 64)

    rows = {1: torch.export.Dim("length", min=2, max=4096)}
    shapes = (rows, rows, None, rows, rows)
    program = torch.export.export(Scan(), Maker("cpu", 20).ssd(2, 20), dynamic_shapes=shapes)
    got, want = (
        run(function, Maker("cpu", 90).ssd(2, 90, grad=True))
        for function in (program.module(), Scan())
    )
    assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("kda", "chunk_delta_rule_forward"),
        ("mamba", "ssd_scan_forward"),
        ("packed_attention", "varlen_attention"),
        ("packed_convolution", "causal_conv1d"),
        ("norm", "rms_norm"),
    ],
)
def test_selective_checkpointing_can_keep_an_operator(name, operator):
    function, inputs = CASES[name]
    kept = [getattr(torch.ops.sennit, operator).default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
    with sennit.trace() as calls:
        call = functools.partial(
            checkpoint.checkpoint, function, use_reentrant=False, context_fn=contexts
        )
        got = run(call, inputs(Maker("cpu", 20)))
    assert [call.op.endswith("_backward") for call in calls] == [False, True]
    assert_same_bits(got, run(function, inputs(Maker("cpu", 20))))
