"""A patched model compiles into one graph, for training and for decoding from a static cache."""

import pytest
import torch
import transformers

import sennit
from hf_cases import MODELS, assert_equal_in_fp32, operations, padding, patched, tokens, train
from support.checks import offsets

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
    model.compile(backend="aot_eager", fullgraph=True)
    assert_equal_in_fp32(train(model, input_ids, **inputs), want)


def test_a_padded_step_is_one_graph(device):
    model, input_ids = patched("llama", device), tokens(2, 20, device)
    inputs = {"attention_mask": padding([(5, 0), (0, 8)], 20, device), "use_cache": False}
    want = train(model, input_ids, **inputs)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_equal_in_fp32(train(model, input_ids, **inputs), want)


@pytest.mark.parametrize("name", ["qwen3_5", "bamba"])
def test_generate_compiles_its_decode_step_once(name, device):
    model, graphs = patched(name, device).eval(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    options = {"attention_mask": padding([(0, 0), (3, 0)], 5, device), "max_new_tokens": 5}
    want = model.generate(tokens(2, 5, device), **options)
    options |= {"cache_implementation": "static", "compile_config": config}
    with sennit.trace() as calls:
        assert torch.equal(model.generate(tokens(2, 5, device), **options), want)
    assert len(graphs) == 1
    assert {"causal_conv1d_update", MODELS[name][2][1]} <= operations(calls)


@pytest.mark.gpu
def test_generate_replays_cuda_graphs():
    """On a GPU a static cache makes `generate` compile with Inductor, unasked."""
    model = patched("qwen3_5", "cuda").eval()
    options = {"attention_mask": padding([(0, 0), (3, 0)], 5, "cuda"), "max_new_tokens": 8}
    want = model.generate(tokens(2, 5, "cuda"), **options)
    got = model.generate(tokens(2, 5, "cuda"), cache_implementation="static", **options)
    assert torch.equal(got, want)
