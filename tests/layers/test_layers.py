"""`sennit.layers`, in eager calls."""

import collections
import subprocess
import sys

import pytest
import torch

from sennit import layers
from support.checks import assert_within, captured, offsets
from support.faults import refused
from support.hybrid import HIDDEN, KINDS, make_layer, step, tokens

each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_close(got, want, device):
    assert_within(got, want, collections.defaultdict(lambda: 2e-4 if device == "cpu" else 4e-2))


@each_kind
@pytest.mark.parametrize("lengths", [(30, 0, 1, 39, 70), (70, 69, 1)])
def test_packed_sequences_equal_separate_ones(kind, lengths, route):
    layer, x = make_layer(kind, route.device), tokens(2, 70, route.device)

    def separately(x):
        pieces = x.flatten(0, 1).split(lengths)
        return torch.cat([layer(piece[None])[0] for piece in pieces if len(piece)]).view_as(x)

    packed = step(layer, layer, x, offsets(lengths, torch.int64).to(route.device))
    assert_close(packed, step(separately, layer, x), route.device)


@each_kind
@torch.no_grad()
def test_padding_past_the_last_offset_changes_no_sequence(kind, route):
    layer, x = make_layer(kind, route.device), tokens(1, 50, route.device)
    padded = layer(x, offsets([40]).to(route.device))
    assert not padded[:, 40:].any()
    assert_close({"out": padded[:, :40]}, {"out": layer(x[:, :40])}, route.device)


@each_kind
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([0, 8], "ends at 8, but x has 16 tokens in 2 rows"),
        ([3, 16], r"cu_seqlens\[0\] is 3"),
        ([0, 9, 8, 16], r"cu_seqlens\[2\] is 8"),
        ([0, 2**32 + 16], r"cu_seqlens\[1\] is 4294967312"),
    ],
)
def test_bad_offsets_are_refused(kind, bad, cause, device):
    layer, x = make_layer(kind, device), tokens(2, 8, device)
    with refused(cause):
        layer(x, torch.tensor(bad, device=device))


@pytest.mark.gpu
@each_kind
@torch.no_grad()
def test_a_replay_with_bad_offsets_gives_nan(kind):
    layer, x, given = make_layer(kind, "cuda"), tokens(2, 8, "cuda"), offsets([8, 8]).cuda()
    graph, out = captured(lambda: layer(x, given))
    given[-1] = 8
    with refused("earlier call of sennit.layers .* ends at 8"):
        graph.replay()
    assert out.isnan().all()


@torch.no_grad()
def test_a_full_cache_is_refused_and_keeps_its_tokens(device):
    layer, x = make_layer(layers.GatedAttention, device), tokens(1, 5, device)
    cache = layer.new_cache(1, 4)
    layer(x[:, :3], cache=cache)
    keys = cache.keys.nan_to_num()
    with refused("cache"):
        layer(x[:, 3:], cache=cache)
    assert torch.equal(cache.keys.nan_to_num(), keys)


@each_kind
@torch.no_grad()
def test_prefill_and_decode_equal_one_pass(kind, route):
    layer, x = make_layer(kind, route.device), tokens(2, 90, route.device)
    cache = layer.new_cache(2, 90)
    layer(x[:, 50:], cache=cache)
    cache.reset()
    pieces = [layer(piece, cache=cache) for piece in x.split([1, 70, 2, 1, 1, 1, 14], dim=1)]
    assert_close({"out": torch.cat(pieces, dim=1)}, {"out": layer(x)}, route.device)


@each_kind
@torch.inference_mode()
def test_prompts_of_different_lengths_decode_together(kind, route):
    layer = make_layer(kind, route.device)
    texts, cache = [tokens(1, length, route.device) for length in (9, 21)], layer.new_cache(2, 32)
    for row, text in enumerate(texts):
        layer(text[:, :-1], cache=cache.rows(row, row + 1))
    got = layer(torch.cat([text[:, -1:] for text in texts]), cache=cache)
    want = torch.cat([layer(text)[:, -1:] for text in texts])
    assert_close({"out": got}, {"out": want}, route.device)


@torch.no_grad()
def test_a_window_hides_older_tokens():
    layer, x = make_layer(layers.GatedAttention, window=5), tokens(1, 20)
    torch.testing.assert_close(layer(x)[:, -1], layer(x[:, -5:])[:, -1])
    assert not torch.allclose(layer(x)[:, -1], layer(x[:, -4:])[:, -1], atol=1e-3)


@each_kind
def test_autocast_trains_and_decodes(kind, device):
    layer, x = make_layer(kind, device).float(), tokens(1, 20, device).float()
    with torch.autocast(device, torch.bfloat16):
        out, cache = layer(x), layer.new_cache(1, 20)
        with torch.no_grad():
            pieces = [layer(piece, cache=cache) for piece in x.split([19, 1], dim=1)]
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())
    assert_within({"out": torch.cat(pieces, dim=1)}, {"out": out.detach()}, {"out": 4e-2})


@each_kind
def test_a_layer_can_be_built_on_the_meta_device(kind):
    layer = make_layer(kind, "meta").to_empty(device="cpu")
    for parameter in layer.parameters():
        parameter.detach().fill_(torch.nan)
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert layer(tokens(1, 5)).isfinite().all()


@each_kind
@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda layer, x, cache: layer(x[0]), ValueError, r"expected \[B, T, 64\]"),
        (lambda layer, x, cache: layer(x, [0, 5]), TypeError, "cu_seqlens has type list"),
        (lambda layer, x, cache: layer(x, torch.ones(2)), ValueError, "int32 or int64"),
        (lambda layer, x, cache: layer(x, offsets([5])[:0]), ValueError, "cu_seqlens is empty"),
        (lambda layer, x, cache: layer(x, offsets([11])), ValueError, "x has 10 tokens"),
        (lambda layer, x, cache: layer(x, cp_context=1), TypeError, "Context"),
        (lambda layer, x, cache: layer(x, cache=[cache]), TypeError, "new_cache"),
        (lambda layer, x, cache: layer(x[:1], cache=cache), ValueError, "cache has 2"),
        (lambda layer, x, cache: layer(x, offsets([5]), cache=cache), NotImplementedError, "rows"),
        (lambda layer, x, cache: layer(x, cache=cache), RuntimeError, "no_grad"),
        (lambda layer, x, cache: layer.new_cache(0, 5), ValueError, "batch_size is 0"),
    ],
)
def test_a_bad_call_names_its_cause(kind, call, error, cause):
    layer = make_layer(kind)
    with pytest.raises(error, match=cause):
        call(layer, tokens(2, 5), layer.new_cache(2, 8))


@each_kind
@torch.no_grad()
def test_a_cache_of_another_dtype_is_refused(kind):
    layer = make_layer(kind)
    with pytest.raises(ValueError, match="pass that dtype to new_cache"):
        layer(tokens(1, 1), cache=layer.new_cache(1, 8, torch.bfloat16))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: layers.KDA(HIDDEN, 2, 12), "head_dim is 12"),
        (lambda: layers.KDA(HIDDEN, 2, lower_bound=1.0), "lower_bound is 1.0"),
        (lambda: layers.GatedDeltaRule(HIDDEN, 2, num_v_heads=3), "num_v_heads is 3"),
        (lambda: layers.GatedDeltaRule(HIDDEN, 2, conv_size=5), "conv_size is 5"),
        (lambda: layers.Mamba2(HIDDEN, 3, num_groups=2), "multiple of num_groups"),
        (lambda: layers.Mamba2(0, 2), "hidden_size is 0"),
        (lambda: layers.GatedAttention(HIDDEN, 2, rotary_dim=7), "rotary_dim is 7"),
        (lambda: layers.GatedAttention(HIDDEN, 2, window=0), "window is 0"),
        (lambda: layers.GatedAttention(HIDDEN, 2).new_cache(1), "max_length is None"),
    ],
)
def test_a_bad_size_names_its_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_torch_is_imported_only_with_the_modules_that_need_it():
    script = (
        "import sys, sennit; assert 'torch' not in sys.modules; assert not hasattr(sennit, 'x');"
        "assert sennit.layers.KDA and 'torch' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
