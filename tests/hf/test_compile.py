"""A patched model compiles into one graph, for training and for decoding from a static cache."""

import pytest
import torch
import transformers

import sennit
from hf.cases import (
    MODELS,
    assert_equal_in_fp32,
    assert_same_logits,
    describe,
    on_cache,
    operations,
    padding,
    patched,
    tokens,
    train,
)
from sennit.hf._cache import returned_cache
from support.checks import offsets
from support.tracing import WHOLE_GRAPHS

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
def test_a_packed_step_with_checkpoints_is_one_graph(name, device):
    model, input_ids = patched(name, device), tokens(1, 20, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    inputs = {"cu_seq_lens_q": offsets([9, 11]).to(device), "use_cache": False}
    want = train(model, input_ids, **inputs)
    model.compile(backend="aot_eager", fullgraph=WHOLE_GRAPHS)
    assert_equal_in_fp32(train(model, input_ids, **inputs), want)


@pytest.mark.parametrize("name", ["llama", "bamba"])
def test_a_padded_step_is_one_graph(name, device):
    model, input_ids = patched(name, device), tokens(2, 20, device)
    inputs = {"attention_mask": padding([(5, 0), (0, 8)], 20, device), "use_cache": False}
    want = train(model, input_ids, **inputs)
    model.compile(backend="aot_eager", fullgraph=WHOLE_GRAPHS)
    assert_equal_in_fp32(train(model, input_ids, **inputs), want)


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "nemotron_h", "lfm2"])
def test_one_graph_serves_all_positions_and_masks(name, device):
    model, input_ids, graphs = patched(name, device), tokens(2, 20, device), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows, pads in ([[20], [20]], 0), ([[7, 1, 12], [9, 11]], 0), ([[20], [3, 17]], 4):
        inputs = describe(rows, "position_ids", device) | {"use_cache": False}
        inputs["attention_mask"] = padding([(pads, 0), (0, pads)], 20, device)
        want = train(model, input_ids, **inputs)
        got = train(compiled, input_ids, **inputs)
        assert_equal_in_fp32({n.removeprefix("_orig_mod."): x for n, x in got.items()}, want)
    assert len(graphs) == 1 or not WHOLE_GRAPHS


def test_an_exported_model_follows_its_positions():
    model, input_ids = patched("qwen3_5").eval().requires_grad_(False), tokens(1, 20)
    whole, packed = (describe([x], "position_ids") | {"use_cache": False} for x in ([20], [9, 11]))
    exported = torch.export.export(model, (input_ids,), whole).module()
    for inputs in whole, packed:
        assert_same_logits(exported(input_ids, **inputs).logits, model(input_ids, **inputs).logits)


def test_a_graph_checks_its_offsets():
    model = torch.compile(patched("llama"), backend="eager", fullgraph=WHOLE_GRAPHS)
    with pytest.raises((RuntimeError, ValueError), match="cu_seq_lens_q does not fit"):
        model(tokens(1, 20), cu_seq_lens_q=offsets([9, 8]), use_cache=False)


def test_a_step_after_a_graph_is_refused_only_if_its_row_was_packed():
    model = patched("llama").eval().requires_grad_(False)
    compiled = torch.compile(model, backend="eager", fullgraph=WHOLE_GRAPHS)
    whole, packed = (
        returned_cache(compiled(tokens(1, 8), **describe([lengths], "position_ids")))
        for lengths in ([8], [3, 5])
    )
    on_cache(model, whole, tokens(1, 1))
    with pytest.raises(NotImplementedError, match="filled by a packed row"):
        on_cache(model, packed, tokens(1, 1))


@pytest.mark.parametrize("name", ["qwen3_5", "bamba"])
def test_generate_compiles_its_decode_step_once(name, device):
    model, graphs = patched(name, device).eval(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(fullgraph=WHOLE_GRAPHS, backend=backend, mode=None)
    config._compile_all_devices = True
    options = {"attention_mask": padding([(0, 0), (3, 0)], 5, device), "max_new_tokens": 5}
    want = model.generate(tokens(2, 5, device), **options)
    options |= {"cache_implementation": "static", "compile_config": config}
    with sennit.trace() as calls:
        assert torch.equal(model.generate(tokens(2, 5, device), **options), want)
    assert len(graphs) == 1 or not WHOLE_GRAPHS
    assert {"causal_conv1d_update", MODELS[name][2][1]} <= operations(calls)


@pytest.mark.gpu
def test_generate_replays_cuda_graphs():
    """On a GPU a static cache makes transformers' loop compile with Inductor, unasked."""
    model = sennit.hf.patch(patched("qwen3_5"), fast_generate=False).cuda().eval()
    options = {"attention_mask": padding([(0, 0), (3, 0)], 5, "cuda"), "max_new_tokens": 8}
    want = model.generate(tokens(2, 5, "cuda"), **options)
    got = model.generate(tokens(2, 5, "cuda"), cache_implementation="static", **options)
    assert torch.equal(got, want)
