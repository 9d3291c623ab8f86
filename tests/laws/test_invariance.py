"""In `batch_invariant`, a token's results depend only on its own sequence up to that token."""

import pytest
import torch

import sennit
from sennit import ssd_chunk_state
from support.records import Example, each_example, examples
from support.sequences import Layout, outputs_of

pytestmark = pytest.mark.filterwarnings("ignore:.*slower portable route")

SCANS = pytest.mark.parametrize(
    "name", ["chunk_gated_delta_rule", "chunk_kda", "mamba_chunk_scan_combined"]
)


@pytest.fixture(autouse=True)
def _in_the_mode():
    with sennit.batch_invariant():
        yield


def sized(example, route):
    """A call in each dtype that has the route. It is long enough for the usual mode to cut it."""
    is_tuned = route.name == "hopper"
    for dtype in [torch.bfloat16] + [torch.float32] * (not is_tuned):
        tokens = 1091 if is_tuned else 331
        yield example(route.device, tokens=tokens, dtype=dtype), tokens


def with_gradients(call):
    return call.changed(**{x: call.tensors[x].detach().requires_grad_() for x in call.trained})


def assert_equal(got, want, what):
    __tracebackhide__ = True
    assert got.shape == want.shape, what
    assert torch.equal(got, want), f"{what}: {int((got != want).sum())} of {got.numel()} differ"


def assert_invariant(call, tokens):
    layout, compared = Layout(call, tokens), 0
    whole = outputs_of(with_gradients(call.to(call.device)))
    # A query that is not causal reads what follows it, and so does a backward.
    is_causal = "causal" in call.arguments or not {"q", "k", "v"} >= call.tensors.keys()
    for sequence in layout.sequences:
        size = sequence.tokens.stop - sequence.tokens.start
        lengths = {1, 7, 64, 85, size} if layout.has_tokens and is_causal else {size}
        for length in sorted(n for n in lengths if 0 < n <= size):
            for name, got in outputs_of(layout.alone(sequence, length)).items():
                x, want = whole[name], None
                if tokens in x.shape:
                    want = layout.tokens_of(x, sequence, length)
                elif length == size and name != "states":
                    is_of_row = len(x) == layout.rows and layout.has_tokens
                    is_last = sequence.tokens.stop == tokens
                    want = layout.entry_of(name, x, sequence) if is_last or not is_of_row else None
                if want is not None:
                    assert_equal(got, want, f"{name} of {sequence}, {length} tokens")
                    compared += 1
    assert compared


def has_own_test(call):
    """Backwards are not invariant, and the functions of given chunks follow below. A call with
    checkpoints has the bits of the plain scan, as the engines' tests show."""
    names = {"checkpoint_offsets", "grad_output", "do", "cu_chunk_seqlens", "dA_cumsum"}
    return not names.isdisjoint(call.arguments)


@each_example(lambda call: not has_own_test(call))
def test_a_sequence_has_its_own_bits_in_any_batch(example, route):
    for call, tokens in sized(example, route):
        assert_invariant(call, tokens)


ROWS = "swiglu", "sigmoidglu", "sqrelu", "rms_norm", "rms_norm_gated", "causal_conv1d_fn"
ROWS += "cross_entropy", "selective_log_softmax", "linear_log_probs", "moe_routing", "moe_experts"


@pytest.mark.parametrize("example", [each for each in examples() if each.name in ROWS], ids=str)
def test_rows_of_an_odd_width_have_their_own_bits(example, device):
    """Each of them lies otherwise in memory."""
    for dtype in torch.bfloat16, torch.float32:
        head = 132 if example.name == "moe_routing" else 131  # whose groups must divide it
        assert_invariant(example(device, tokens=97, head=head, dtype=dtype), 97)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
@pytest.mark.parametrize("reflects", [False, True])
def test_steep_decays_and_reflections_change_no_earlier_bit(name, reflects, route):
    call, tokens = next(sized(Example(name, "packed"), route))
    g, beta = call.tensors["g"].clone(), call.tensors["beta"].clone()
    for first in 9, 70, 90:  # Each run comes after the end of a shorter call, and within its chunk.
        g[:, first : first + 6] += 60
    beta[:, :90] = -beta[:, :90].abs()
    changes = {"lower_bound": None} if name == "chunk_kda" else {}
    assert_invariant(call.changed(g=g, beta=beta, allow_neg_eigval=reflects, **changes), tokens)


@SCANS
def test_a_scan_goes_on_from_its_state_at_any_multiple_of_64(name, route):
    for call, tokens in sized(Example(name, "dense"), route):
        assert_goes_on(call, tokens)


def assert_goes_on(call, tokens):
    key = next(key for key in call.tensors if key.startswith("initial_state"))
    state = call.tensors[key].float()
    want, want_state = call.changed(**{key: state}).forward()
    for span in slice(0, 64), slice(64, 256), slice(256, 320), slice(320, 321), slice(320, None):
        parts = {k: x[:, span] for k, x in call.tensors.items() if tokens in x.shape}
        out, last = call.changed(**parts, **{key: state}).forward()
        assert_equal(out, want[:, span], span)
        state = state if span.stop == 321 else last
    assert_equal(state, want_state, "the state")


@SCANS
@pytest.mark.parametrize("form", ["dense", "packed"])
def test_results_and_gradients_of_a_scan_are_accurate(name, form, route):
    example = Example(name, form)
    example(route.device, tokens=140).check(route.device)


@pytest.mark.sanitizer
def test_the_modes_own_kernels_stay_in_bounds(route):
    scan = Example("chunk_gated_delta_rule", "packed")("cuda", tokens=70)
    given = {"beta": scan.tensors["beta"].sigmoid(), "use_beta_sigmoid_in_kernel": False}
    calls = [scan.changed(allow_neg_eigval=True), scan.changed(**given)]
    calls += [Example("mamba_chunk_scan_combined", x)("cuda") for x in ("packed", "varlen states")]
    for call in calls:
        assert all(x.isfinite().all() for x in call.run().values())


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_reflections_are_accurate_and_a_given_beta_above_one_raises(name, route):
    call = Example(name, "packed")(route.device, tokens=100)
    call.changed(allow_neg_eigval=True).check(route.device)
    beta = call.tensors["beta"].sigmoid()
    call = call.changed(beta=beta, use_beta_sigmoid_in_kernel=False).to(route.device)
    assert call.outputs()["o"].isfinite().all()
    sennit.synchronize()
    call.tensors["beta"][0, 5, 1] = 1.5
    with pytest.raises(ValueError, match="beta has a value above 1"):  # noqa: PT012
        assert call.outputs()["o"][0, :, 1].isnan().any()
        sennit.synchronize()


def test_given_chunks_of_64_give_the_bits_of_the_dense_scan(route):
    for call, _ in sized(Example("mamba_chunk_scan_combined", "dense"), route):
        assert_chunks_agree(call)


def assert_chunks_agree(call):
    given = call.tensors | {"initial_states": call.tensors["initial_states"].float()}
    each = {name: given[name][:, :150] for name in ("x", "dt", "B", "C", "z")}
    shared = {name: given[name] for name in ("A", "D", "dt_bias", "initial_states")}
    shared |= {"chunk_size": 128, "dt_softplus": True}
    want, states = sennit.mamba_chunk_scan_combined(**each, **shared, return_final_states=True)

    def indices(*values):
        return torch.tensor(values, dtype=torch.int32, device=call.device)

    each, ends = {k: x.flatten(0, 1) for k, x in each.items()}, indices(0, 128, 150, 214, 300)
    out = torch.empty_like(each["x"])
    chunks = {"cu_chunk_seqlens": ends, "last_chunk_indices": indices(1, 3)}
    last = sennit.mamba_chunk_scan_combined_varlen(
        **each, **shared, **chunks, seq_idx=indices(0, 0, 1, 1), out=out, state_dtype=torch.float32
    )
    assert_equal(out, want.flatten(0, 1), "out")
    assert_equal(last, states, "the states")

    def chunk_states(first, ends):
        x, dt, B = (each[name][first:] for name in ("x", "dt", "B"))
        sums, steps = ssd_chunk_state.chunk_cumsum_fwd(dt, shared["A"], 128, ends, dt_softplus=True)
        return ssd_chunk_state.chunk_state_fwd(B, x, steps, sums, ends)

    assert_equal(chunk_states(214, indices(0, 86)), chunk_states(0, ends)[3:], "a chunk's state")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_an_mlp_and_a_head_have_their_own_bits_in_any_batch(dtype, device):
    torch.manual_seed(0)
    rows, inner = (300, 200) if device == "cpu" else (3000, 2304)  # enough for the fused products
    x, gate, up, down, head = (
        (torch.randn(shape, device=device) / shape[1] ** 0.25).to(dtype).requires_grad_()
        for shape in ((rows, 264), (inner, 264), (inner, 264), (264, inner), (1001, 264))
    )
    target = torch.randint(1001, (rows,), device=device)

    def results(x, target):
        statistics = sennit.linear_log_probs(x, head, target, outputs=["log_probs", "entropy"])
        losses = sennit.linear_cross_entropy(x, head, target, reduction="none")
        mlps = sennit.mlp(x, up, down, gate), sennit.mlp(x, up, down, activation="relu2")
        return *statistics[:2], losses, *mlps

    whole = results(x, target)
    with torch.no_grad():
        for span in slice(0, 1), slice(130, 133), slice(7, 290):
            for i, got in enumerate(results(x[span], target[span])):
                assert_equal(got, whole[i][span], f"result {i} of {span}")


def test_context_parallelism_raises():
    with pytest.raises(NotImplementedError, match="cp_context"):
        Example("chunk_kda", "dense")().changed(cp_context=object()).forward()
