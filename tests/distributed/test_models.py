"""Whole models across ranks: a hybrid of `sennit.layers`, and patched transformers models."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sennit
from distributed.cases import Batch
from hf import cases as hf_cases
from sennit.distributed import Context
from support.checks import assert_within, named
from support.hybrid import HIDDEN, Hybrid
from support.ranks import ALL, FOUR, SHARED_CARD, TWO, on_ranks, summed

WIDTH = 48
BATCHES = {"rows": Batch(2, WIDTH), "packed": Batch(2, WIDTH, [5, 40, 3, 13, 0, 11, 24])}


def autocast(device):
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def step(model, x, **packing):
    with autocast(x.device.type):
        y = model(x, **packing)
    y.sin().mean().backward()
    return y.detach()


def gradients(model, whole=lambda gradient: gradient):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def assert_close(got, want, device):
    """In bf16, a gate's gradient has a few values, each a sum that may cancel."""
    __tracebackhide__ = True
    in_bf16 = {name: 0.1 if x.numel() <= 8 else 3e-2 for name, x in want.items()}
    assert_within(got, want, in_bf16 if device == "cuda" else dict.fromkeys(want, 2e-4))


def alone(batch, device):
    """A model, its input, and one process's output and gradients."""
    model, x = Hybrid(device).float(), torch.randn(batch.rows, batch.width, HIDDEN).to(device)
    twin = copy.deepcopy(model)
    y = step(twin, x, cu_seqlens=batch.cu_seqlens(device))
    assert all(p.grad is not None for p in twin.parameters())
    return model, x, y, gradients(twin)


def replicate(model, device):
    return DistributedDataParallel(model), lambda gradient: gradient


def shard(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.mixers, model):
        fully_shard(module, mesh=mesh)

    def whole(gradient):
        part = gradient.to_local()
        padded = part.new_zeros(-(-len(gradient) // mesh.size()), *part.shape[1:])
        padded[: len(part)] = part
        return Context().gather(padded, 0)[: len(gradient)]

    return model, whole


@on_ranks(*ALL)
@pytest.mark.parametrize("wrap", [replicate, shard])
@named(BATCHES)
def test_a_hybrid_with_its_tokens_divided_matches_one_process(device, wrap, case):
    model, x, y, want = alone(case, device)
    context, (wrapped, whole) = Context(None, case.cu_seqlens()), wrap(model, device)
    got = context.gather(step(wrapped, context.shard(x), cp_context=context))
    assert_close(gradients(model, whole) | {"y": got}, want | {"y": y}, device)


@on_ranks(*ALL)
@pytest.mark.parametrize("wrap", [replicate, shard])
def test_a_hybrid_with_its_rows_divided_matches_one_process(device, wrap):
    model, x, y, want = alone(Batch(4, WIDTH), device)
    ranks, (wrapped, whole) = Context(), wrap(model, device)
    got = ranks.gather(step(wrapped, ranks.shard(x, 0)), 0)
    assert_close(gradients(model, whole) | {"y": got}, want | {"y": y}, device)


@on_ranks(FOUR)
def test_rows_and_tokens_may_both_be_divided(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "context"))
    model, x, _, want = alone(BATCHES["rows"], device)
    context, (model, whole) = Context(mesh.get_group("context")), shard(model, device)
    row = x.chunk(2)[mesh.get_local_rank("data")]
    step(model, context.shard(row), cp_context=context)
    assert_close(gradients(model, whole), want, device)


@on_ranks(TWO)
def test_a_compiled_function_takes_a_context(device):
    def attend(x, context):
        x = context.shard(x)
        x = x * context.positions(*x.shape[:2], x.device)[..., None, None].cos()
        return context.gather(sennit.flash_attn_func(x, x, x, cp_context=context).sin())

    x, context = torch.randn(2, WIDTH, 2, 8), Context(None, BATCHES["packed"].cu_seqlens())
    assert torch.equal(torch.compile(attend, backend="eager")(x, context), attend(x, context))


def model_inputs(kind, device):
    packed = Batch(2, WIDTH, [5, 40, 3, 13, 11, 24])
    if kind == "positions":
        positions = torch.cat([torch.arange(length) for length in packed.lengths])
        return {"position_ids": positions.view(2, WIDTH).to(device)}
    if kind == "ids":
        return {"seq_idx": packed.seq_idx(device).int()}
    if kind == "padding":
        return {"attention_mask": hf_cases.padding([(15, 0), (0, 26)], WIDTH, device)}
    return {}


def check_patched(name, kind, device):
    ids, inputs, ranks = hf_cases.tokens(2, WIDTH, device), model_inputs(kind, device), Context()
    with autocast(device):
        want = hf_cases.train(hf_cases.patched(name, device), ids, **inputs)

    model = sennit.hf.patch(hf_cases.plain(name), context_parallel=dist.group.WORLD).to(device)
    if kind == "positions":
        model.gradient_checkpointing_enable()
    shards = {key: ranks.shard(x) for key, x in inputs.items()}
    with autocast(device):
        logits = ranks.gather(model.train()(input_ids=ranks.shard(ids), **shards).logits)
    real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    logits = hf_cases.results(model, logits[real], ids[real])["logits"]
    got = gradients(model, lambda gradient: summed(gradient) / ranks.size) | {"logits": logits}
    assert_close(got, want, device)


@on_ranks(*ALL)
@hf_cases.one_of_each
def test_a_patched_model_with_packed_rows_matches_one_process(device, name):
    check_patched(name, "positions", device)


@on_ranks(TWO, SHARED_CARD)
@hf_cases.one_of_each
@pytest.mark.parametrize("kind", ["rows", "ids", "padding"])
def test_a_patched_model_takes_every_kind_of_batch(device, name, kind):
    check_patched(name, kind, device)


@on_ranks(TWO)
@pytest.mark.parametrize("kind", ["rows", "positions"])
@pytest.mark.parametrize("name", ["qwen3_5", "mamba2", "lfm2"])
def test_plain_labels_lose_no_target_and_weigh_all_alike(device, name, kind):
    ids, inputs, ranks = hf_cases.tokens(2, WIDTH), model_inputs(kind, device), Context()
    inputs |= {"input_ids": ids, "labels": ids.masked_fill(torch.arange(WIDTH) < 20, -100)}
    whole = hf_cases.patched(name)
    (want := whole(**inputs).loss).backward()
    model = sennit.hf.patch(hf_cases.plain(name), context_parallel=dist.group.WORLD)
    (loss := model(**{key: ranks.shard(x) for key, x in inputs.items()}).loss).backward()
    got = gradients(model, lambda gradient: summed(gradient) / ranks.size)
    got["loss"] = summed(loss.detach()) / ranks.size
    assert_close(got, gradients(whole) | {"loss": want.detach()}, device)


def shard_layers(model, device, with_head):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.model.layers, *[model.lm_head] * with_head, model):
        fully_shard(module, mesh=mesh)
    return model, lambda gradient: gradient.full_tensor()


WRAPPERS = {
    "DDP": replicate,
    "FSDP2": functools.partial(shard_layers, with_head=False),
    "FSDP2 with the head apart": functools.partial(shard_layers, with_head=True),
}


@on_ranks(TWO)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_fused_model_with_its_rows_divided_matches_the_plain_one(device, name, wrapper):
    ids, before, model = hf_cases.tokens(4, WIDTH), hf_cases.plain(name), hf_cases.patched(name)
    want = before(ids, labels=ids)
    want.loss.backward()
    (wrapped, whole), own = WRAPPERS[wrapper](model, device), Context().shard(ids, 0)
    output = wrapped(own, labels=own)
    output.loss.backward()
    got = gradients(model, whole) | {"logits": output.logits.detach()}
    logits = Context().shard(want.logits.detach(), 0)
    assert_close(got, gradients(before) | {"logits": logits}, device)


@on_ranks(TWO)
def test_a_patched_model_refuses_unequal_shards(device):
    model = sennit.hf.patch(hf_cases.plain("qwen3_5"), context_parallel=dist.group.WORLD)
    with pytest.raises(ValueError, match="tokens is 8 on rank 0, but 9 on rank 1"):
        model(input_ids=hf_cases.tokens(1, 8 + dist.get_rank()))


@on_ranks(TWO)
def test_a_patched_model_refuses_zigzag_shards(device):
    model = sennit.hf.patch(hf_cases.plain("qwen3_5"), context_parallel=dist.group.WORLD)
    own = torch.arange(16).view(4, 4)[[dist.get_rank(), 3 - dist.get_rank()]].view(1, 8)
    with pytest.raises(NotImplementedError, match="two runs of tokens on each rank"):
        model(input_ids=hf_cases.tokens(1, 8), position_ids=own)


@on_ranks(TWO)
def test_a_layer_shares_its_refusal(device):
    x = torch.ones(1, 4, HIDDEN + dist.get_rank())
    with pytest.raises(ValueError, match=f"expected .B, T, {HIDDEN}"):
        Hybrid()(x, cp_context=Context())
