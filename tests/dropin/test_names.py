"""Each served name that is more than one of our own functions, against float64."""

import copy
import inspect
import pickle

import pytest
import torch

import sennit
from dropin import reference
from ops.delta_rule.reference import unit
from ops.ssd import reference as ssd
from sennit.dropin._names import MODULES
from support.calls import Call
from support.checks import assert_same_bits, assert_within, ids, named, offsets, with_gradients
from support.draws import normal

EVERY = {f"{module}.{name}": x for module, names in MODULES.items() for name, x in names.items()}
# Of a few operations in a row. Sums over all tokens, such as dA, cancel in part.
LIMITS = {torch.float32: 3e-5, torch.bfloat16: 1.5e-2, torch.float16: 2e-3}
PACKED = offsets([17, 0, 1, 2, 50])

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def served(name):
    """The one object whose full name ends like this."""
    (found,) = {x for path, x in EVERY.items() if f".{path}".endswith(f".{name}")}
    return found


def check(name, exact, arguments, device, results=("out",), constant=()):
    """The results and the gradient of every float, in the limits of the first tensor's dtype."""
    floats = {n: x for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    dtype, wrt = next(iter(floats.values())).dtype, [n for n in floats if n not in constant]
    limits = dict.fromkeys(LIMITS, LIMITS[dtype])
    call = Call(served(name), exact, arguments, dict.fromkeys(results), limits, dtype, tuple(wrt))
    draw, shapes = normal("cpu", dtype, 1), call.exact()
    incoming = {n: draw(*shapes[n].shape) if n in shapes else None for n in results}
    Call(call.function, exact, arguments, incoming, limits, dtype, call.wrt).check(device)


@each_dtype
@named(
    {
        "constant decays": ("g_gamma initial_state", None, "mamba_chunk_scan_combined"),
        "no decay": ("", None, "mamba_chunk_scan_combined"),
        "packed": ("g_gamma no_final", PACKED, "mamba_chunk_scan_combined"),
        "v first": ("g_gamma initial_state state_v_first", None, "mamba_chunk_scan_combined"),
        "each token's decay": ("g g_gamma initial_state", None, "chunk_gated_delta_rule"),
        "packed with states": ("g_gamma initial_state", PACKED, "chunk_gated_delta_rule"),
    }
)
def test_simple_gla_is_exact(case, dtype, device):
    arguments = gla_arguments(*case[:2], dtype)
    with sennit.trace() as calls:
        check("chunk_simple_gla", reference.simple_gla, arguments, device, ("o", "state"))
    assert [call.op for call in calls] == [case[2], f"{case[2]}_backward"]
    step = served("fused_recurrent_simple_gla")
    limits = dict.fromkeys(LIMITS, LIMITS[dtype])
    incoming = dict.fromkeys(("o", "state"))
    Call(step, reference.simple_gla, arguments, incoming, limits, dtype).check(device)


def gla_arguments(words, cu_seqlens, dtype):
    draw, rows = normal("cpu", dtype), (2 if cu_seqlens is None else 1, 70, 2)
    states = 2 if cu_seqlens is None else len(cu_seqlens) - 1, 2, 64, 32
    optional = {"g": -draw(*rows).float().square() / 9, "g_gamma": -torch.tensor([0.01, 0.5])}
    optional |= {"initial_state": draw(*states).float(), "state_v_first": True}
    if "state_v_first" in words:
        optional["initial_state"] = optional["initial_state"].mT
    return {
        **{"q": draw(*rows, 64), "k": draw(*rows, 64), "v": draw(*rows, 32)},
        **{name: x for name, x in optional.items() if name in words.split()},
        **{"output_final_state": "no_final" not in words, "cu_seqlens": cu_seqlens},
    }


def test_simple_gla_takes_fp16_and_trains_token_by_token(device):
    arguments = gla_arguments("g initial_state", None, torch.float16)
    check("fused_recurrent_simple_gla", reference.simple_gla, arguments, device, ("o", "state"))


def test_simple_gla_sees_that_an_expanded_decay_is_constant():
    arguments = gla_arguments("g_gamma", None, torch.float32)
    want, _ = served("chunk_simple_gla")(**arguments)
    arguments["g"] = arguments.pop("g_gamma").expand(2, 70, 2)
    assert torch.equal(served("chunk_simple_gla")(**arguments)[0], want)


def conv_arguments(dtype, batch=2, tokens=70, cache=True, cu_seqlens=None, width=4):
    draw, sequences = normal("cpu", dtype), batch if cu_seqlens is None else len(cu_seqlens) - 1
    return {
        **{"x": draw(batch, tokens, 40), "weight": draw(40, width), "bias": draw(40)},
        "residual": draw(batch, tokens, 40),
        "initial_state": draw(sequences, 40, width) if cache else None,
        **{"output_final_state": True, "activation": "silu", "cu_seqlens": cu_seqlens},
    }


@each_dtype
@named(
    {
        "rows": {},
        "no cache": {"cache": False, "width": 2},
        "shorter than the cache": {"tokens": 2},
        "shorter than a new cache": {"tokens": 2, "cache": False},
        "packed": {"batch": 1, "cu_seqlens": PACKED, "cache": False},
        "packed with a cache": {"batch": 1, "cu_seqlens": PACKED.long(), "width": 3},
        "packed with padding": {"batch": 1, "tokens": 75, "cu_seqlens": PACKED},
    }
)
def test_flas_convolution_is_exact(case, dtype, device):
    arguments = conv_arguments(dtype, **case)
    check("convolution.causal_conv1d", reference.causal_conv1d, arguments, device, ("y", "state"))


@named(
    {
        "rows": (3, 1, None, True),
        "packed": (1, 3, offsets([1, 1, 1]), True),
        "as many tokens as sequences": (1, 3, offsets([2, 0, 1]), False),
    }
)
def test_single_tokens_update_the_cache_in_place(case, device):
    batch, tokens, cu_seqlens, in_place = case
    given = conv_arguments(torch.float32, batch, tokens, cu_seqlens=cu_seqlens)
    want = reference.causal_conv1d(**given)
    module = served("ShortConvolution")(40, 4, bias=True, device=device)
    module.load_state_dict({"weight": given["weight"][:, None], "bias": given["bias"]})
    x, residual, cache = (given[name].to(device) for name in ("x", "residual", "initial_state"))
    with torch.no_grad():
        got = module(
            x, residual, None, cache, True, cu_seqlens if batch > 1 else cu_seqlens.to(device)
        )
    torch.testing.assert_close(got, want, check_device=False)
    assert (got[1] is cache) == in_place


def test_a_mask_zeroes_a_copy_of_x():
    module, x = served("ShortConvolution")(8, 4), torch.randn(2, 5, 8)
    mask, before = torch.tensor([[0, 0, 1, 1, 1], [1] * 5]), x.clone()
    out, cache = module(x, mask=mask)
    assert torch.equal(out, module(x * mask[..., None])[0])
    assert cache is None
    assert torch.equal(x, before)


def test_the_states_of_packed_sequences_are_their_last_tokens(device):
    arguments = {"x": torch.randn(70, 24), "cu_seqlens": PACKED, "state_len": 4}
    name = "causal_conv1d_varlen_states"
    check(name, reference.causal_conv1d_varlen_states, arguments, device)


def test_initial_states_feed_the_first_packed_sequence(device):
    def exact(x, weight, seq_idx, initial_states):
        first = reference.causal_conv1d_fn(x[..., :2], weight, initial_states=initial_states)
        return torch.cat([first, reference.causal_conv1d_fn(x[..., 2:], weight)], 2)

    draw = normal("cpu", torch.float32)
    arguments = {"x": draw(1, 8, 9), "weight": draw(8, 4), "initial_states": draw(1, 8, 3)}
    check("causal_conv1d_fn", exact, arguments | {"seq_idx": ids(2, 7) + 3}, device)


@each_dtype
@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
@pytest.mark.parametrize("absent", ["", "residual", "weight bias", "weight bias residual"])
def test_the_gated_norm_is_exact(absent, activation, dtype, device):
    draw = normal("cpu", dtype)
    arguments = {name: draw(2, 9, 3, 64) for name in ("x", "g", "residual")}
    arguments |= {"weight": draw(64), "bias": draw(64)} | dict.fromkeys(absent.split())
    arguments |= {"activation": activation, "prenorm": True, "eps": 0.1}
    check("rms_norm_gated", reference.rms_norm_gated, arguments, device, ("out", "sum"))


@each_dtype
@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_l2norm_is_exact(size, dtype, device):
    check("l2norm", unit, {"x": size * normal("cpu", dtype)(2, 9, 3, 60)}, device)


def test_the_norms_modules_apply_their_parameters_and_keep_xs_dtype_under_autocast():
    x, g, residual = normal("cpu", torch.float32)(3, 5, 16)
    weight = torch.rand(16)
    normed, total = reference.rms(x + residual, 1e-5) * weight, x + residual
    plain = served("fla.modules.RMSNorm")(16, zero_centered_weight=True)
    gated = served("FusedRMSNormSwishGate")(16, autotune_interval=9)
    mamba = served("layernorm_gated.RMSNorm")(16, group_size=8, norm_before_gate=False)
    for module, own in (plain, weight - 1), (gated, weight), (mamba, weight):
        module.load_state_dict({"weight": own})
    with torch.autocast("cpu"):
        torch.testing.assert_close(plain(x, residual, True), (normed, total))
        torch.testing.assert_close(gated(x, g, residual), normed * g * g.sigmoid())
        torch.testing.assert_close(served("l2norm")(x), unit(x))
    groups = reference.rms((x * g * g.sigmoid()).view(5, 2, 8), 1e-5)
    torch.testing.assert_close(mamba(x, g), groups.view(5, 16) * weight)
    assert gated(x.bfloat16(), g, None, True, True)[1].dtype == torch.float32


@each_dtype
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_the_gate_is_exact_in_both_forms(lower_bound, dtype, device):
    draw, gate = normal("cpu", dtype), served("fused_kda_gate")
    given = {"g": draw(2, 9, 3, 16), "A_log": draw(1, 1, 3, 1), "dt_bias": draw(48)}
    check("fused_kda_gate", reference.fused_kda_gate, given | {"lower_bound": lower_bound}, device)
    g, A_log, dt_bias = given.values()
    assert torch.equal(gate(g.flatten(2), A_log, 16, g_bias=dt_bias), gate(**given))
    assert gate(g, output_dtype=dtype).dtype == dtype


@each_dtype
@pytest.mark.parametrize("form", ["nemotron", "norm first", "no norm", "extra columns", "packed"])
def test_mambas_whole_mixer_is_exact(form, dtype, device):
    draw, extra = normal("cpu", dtype), 16 * (form == "extra columns")
    arguments = {
        "zxbcdt": draw(1, 70, 2 * extra + 64 + 320 + 8),
        **{"conv1d_weight": draw(320, 4) / 2, "conv1d_bias": draw(320), "dt_bias": draw(8) - 2},
        **{"A": -draw(8).float().exp(), "D": draw(8), "chunk_size": 128},
        **{"headdim": 8, "ngroups": 2, "norm_before_gate": form == "norm first"},
        **{"outproj_weight": draw(24, extra + 64), "outproj_bias": draw(24)},
        "rmsnorm_weight": None if form == "no norm" else draw(64),
        "initial_states": draw(1, 8, 8, 64).float(),
        **{"seq_idx": ids(30, 1, 39) if form == "packed" else None, "return_final_states": True},
    }
    name = "mamba_split_conv1d_scan_combined"
    check(name, getattr(reference, name), arguments, device, ("out", "states"))


def test_the_state_update_keeps_a_negative_step():
    draw = normal("cpu", torch.float32)
    state, given = (
        draw(2, 2, 4, 8),
        (draw(2, 2, 4), draw(2, 2, 4), draw(2, 4, 8), *draw(2, 2, 1, 8)),
    )
    want = ssd.selective_state_update(state, *given, dt_limit=(-torch.inf, torch.inf))
    torch.testing.assert_close((served("selective_state_update")(state, *given), state), want)


@each_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@named(
    {
        "one offset": {"seqlen_offsets": 5},
        "offsets": {"seqlen_offsets": torch.tensor([9, 0], dtype=torch.int32)},
        "packed": {"cu_seqlens": PACKED},
        "packed with offsets": {"cu_seqlens": PACKED, "seqlen_offsets": torch.arange(5)},
    }
)
def test_the_rotary_embedding_is_exact(case, interleaved, dtype, device):
    draw, rows = normal("cpu", dtype), (70,) if "cu_seqlens" in case else (2, 35)
    arguments = {"x": draw(*rows, 3, 64), "cos": draw(60, 16), "sin": draw(60, 16)}
    arguments |= {"interleaved": interleaved} | case
    check(
        "apply_rotary_emb", reference.apply_rotary_emb, arguments, device, constant=("cos", "sin")
    )


def test_a_rotation_in_place_has_the_same_gradient():
    draw, rotate = normal("cpu", torch.float32), served("apply_rotary_emb")
    leaf, angles = draw(2, 5, 3, 16).requires_grad_(), draw(2, 5, 8)
    x, want = leaf.clone(), rotate(leaf, *angles)
    assert rotate(x, *angles, inplace=True) is x
    results = [{"out": y, "dx": torch.autograd.grad(y.sum(), leaf)[0]} for y in (x, want)]
    assert_same_bits(*results)


def test_padding_goes_and_comes_back(device):
    mask = torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 0]], device=device)
    x, unused = torch.randn(3, 3, 4, device=device, requires_grad=True), mask.flip(1) * (1 - mask)
    tokens, indices, ends, longest, used = served("unpad_input")(x, mask)
    assert [y.tolist() for y in (indices, ends, used)] == [[1, 2, 6], [0, 2, 2, 3], [2, 0, 1]]
    assert (ends.dtype, used.dtype, longest) == (torch.int32, torch.int32, 2)
    padded = served("bert_padding.pad_input")(tokens, indices, 3, 3)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.float())
    *_, ends, longest, used = served("unpad_input")(x, mask, unused)
    assert (ends.tolist(), longest, used.tolist()) == ([0, 3, 3, 5], 3, [2, 0, 1])


def test_the_cache_of_calls_sees_a_changed_tensor():
    total, x = served("tensor_cache")(lambda x: x.sum()), torch.ones(3)
    assert total(x) is total(x)
    assert total(x.add_(1)) == 6
    with torch.inference_mode():
        x = torch.ones(3)
        assert (total(x), total(x.add_(1))) == (3, 6)


@pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])
def test_flas_keywords_are_taken_if_they_change_no_result(name):
    draw, ours, theirs = normal("cpu", torch.float32), getattr(sennit, name), served(name)
    q, k, v, g = draw(4, 1, 9, 2, 16) / 4
    given, A_log = (q, k, v, -g.abs(), draw(1, 9, 2).sigmoid()), draw(2)
    idle = {"autotune_interval": 8, "head_first": False, "A_log": A_log, "lower_bound": -5.0}
    assert torch.equal(theirs(*given, **idle)[0], ours(*given)[0])
    got = theirs(*given, use_gate_in_kernel=True, A_log=A_log.view(1, 1, 2, 1))[0]
    assert_within(
        {"o": got}, {"o": ours(*given, use_gate_in_kernel=True, A_log=A_log)[0]}, {"o": 0}
    )
    assert inspect.signature(theirs) == inspect.signature(ours)


X, Q = torch.ones(2, 5, 8), torch.ones(1, 5, 2, 8)


@named(
    {
        "head_first": ("chunk_kda", (Q,) * 5, {"head_first": True}, "head_first=True"),
        "unknown": ("chunk_kda", (Q,) * 5, {"window": 3}, "keyword argument 'window'"),
        "unknown in a class": ("ShortConvolution", (8, 4), {"dilation": 2}, "'dilation'"),
        "width": ("ShortConvolution", (8, 5), {}, "kernel_size is 5"),
        "reverse": ("fused_recurrent_simple_gla", (Q,) * 3, {"reverse": True}, "reverse=True"),
        "decays": ("chunk_simple_gla", (Q,) * 4, {}, r"g has shape \[1, 5, 2, 8\]"),
        "A_log": ("fused_kda_gate", (Q, X), {}, "expected 2 values"),
        "cache": (
            "convolution.causal_conv1d",
            (X, X[0].T[:, :4]),
            {"initial_state": X},
            "cache has",
        ),
        "offsets": ("causal_conv1d_varlen_states", (X[0], offsets([9]), 3), {}, "cu_seqlens"),
        "positions": ("apply_rotary_emb", (Q, X[0, :4, :4], X[0, :4, :4]), {}, "cos has 4 pos"),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=case[3]):
        served(case[0])(*case[1], **case[2])


def test_every_name_pickles_and_every_class_builds_on_the_meta_device():
    for each in set(EVERY.values()):
        assert pickle.loads(pickle.dumps(each)) is each
        if isinstance(each, type):
            sizes = (8, 4) if issubclass(each, torch.nn.Conv1d) else (8,)
            assert each(*sizes, device="meta").weight.is_meta
            module = each(*sizes)
            assert module.bias is None
            assert len(sizes) == 2 or torch.equal(module.weight, torch.ones(8))
            for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
                assert_same_bits(twin.state_dict(), module.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.10", reason="older compilers break the graph")
def test_a_layer_of_these_names_compiles_whole():
    conv, norm = served("ShortConvolution")(32, 4), served("FusedRMSNormGated")(16)
    kda, gate, gla = map(served, ("chunk_kda", "fused_kda_gate", "chunk_simple_gla"))

    def layer(x, cache):
        y, cache = conv(x, cache=cache, output_final_state=True, cu_seqlens=PACKED)
        y = y.unflatten(2, (2, 16))
        o, _ = kda(y, y, y, gate(y), y[..., 0].sigmoid(), use_qk_l2norm_in_kernel=True)
        return norm(gla(o, y, y)[0], y), cache

    draw = normal("cpu", torch.float32)
    arguments = {"x": draw(1, 70, 32), "cache": draw(5, 32, 4)}
    incoming = {"out": draw(1, 70, 2, 16), "state": draw(5, 32, 4)}
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    got, want = (with_gradients(f, arguments, incoming, arguments) for f in (compiled, layer))
    torch.testing.assert_close(got, want)
