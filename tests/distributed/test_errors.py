"""Bad input on any rank raises on every rank, and leaves the group usable."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from distributed.cases import OPERATIONS, Batch, check, first, sharded
from sennit.distributed import Context
from support.checks import named
from support.ranks import FOUR, NCCL, SHARED_CARD, TWO, on_ranks

ROW, PACKED = Batch(1, 16), Batch(1, 16, [8, 8])

# The operation, the argument, what becomes of it, and the error.
MISTAKES = {
    "a short beta": ("kda", "beta", lambda x: x[:, 1:], ValueError, "beta has shape"),
    "a beta of few heads": ("gdn", "beta", lambda x: x[..., 1:], ValueError, "beta"),
    "integer keys": ("kda", "k", lambda x: x.int(), ValueError, r"\bk\b"),
    "a list": ("gdn", "v", lambda x: x.tolist(), TypeError, "v has type list"),
    "local offsets": ("kda", "cu_seqlens", lambda _: torch.tensor([0, 4]), ValueError, "Context"),
    "an unknown keyword": ("kda", "gate", lambda _: 1, TypeError, "unexpected keyword"),
    "a wrong state": (
        "gdn",
        "initial_state",
        lambda _: torch.ones(9, 3, 8, 8),
        ValueError,
        "whole",
    ),
    "chunk states": ("kda", "return_intermediate_states", lambda _: 1, NotImplementedError, "cp_"),
    "a short A": ("ssd", "A", lambda x: x[1:], ValueError, r"\bA\b"),
    "a short D": ("ssd", "D", lambda x: x[1:], ValueError, r"\bD\b"),
    "local ids": ("ssd", "seq_idx", lambda _: torch.zeros(1, 4), ValueError, "Context"),
    "varlen states": ("ssd", "return_varlen_states", lambda _: 1, NotImplementedError, "cp_"),
    "no tokens": ("conv", "x", lambda x: x[..., :0], ValueError, "at least one token"),
    "a narrow filter": ("conv", "weight", lambda x: x[:, :1], ValueError, "from 2 to 4"),
    "a short bias": ("conv", "bias", lambda x: x[1:], ValueError, "bias"),
    "fewer keys": ("attention", "k", lambda x: x[:, 1:], ValueError, "k has shape"),
    "odd heads": ("attention", "q", lambda x: x[:, :, 1:], ValueError, "divides"),
    "narrow keys": ("attention", "k", lambda x: x[..., 8:], ValueError, r"\bk\b"),
    "an lse": ("attention", "return_attn_probs", lambda _: True, NotImplementedError, "cp_"),
}


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


@on_ranks(TWO, SHARED_CARD)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_on_every_rank(device, mistake):
    operation, name, spoil, error, message = MISTAKES[mistake]
    for batch in (ROW, PACKED):
        call = OPERATIONS[operation](batch, device)
        good = sharded(call, Context(None, batch.cu_seqlens()))
        bad = good | {name: spoil(good.get(name))}
        for makes_it in (True, dist.get_rank() == 0, is_last()):
            with pytest.raises(error, match=message):
                call.function(**bad if makes_it else good)
    check(call, batch)


@on_ranks(FOUR, SHARED_CARD)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_ranks_must_make_the_same_call(device, operation):
    def run(batch, learns=False):
        call = OPERATIONS[operation](batch, device)
        call.tokens = {name: x.requires_grad_(learns) for name, x in call.tokens.items()}
        call.function(**sharded(call, Context(None, batch.cu_seqlens())))

    last = f"on rank {dist.get_world_size() - 1}: expected the same on every rank"
    with pytest.raises(ValueError, match=last):
        run(Batch(1, 20) if is_last() else ROW)
    with pytest.raises(ValueError, match=r"the packing is None on rank 0, but \[0, 8, 16\]"):
        run(PACKED if is_last() else ROW)
    with pytest.raises(ValueError, match=f"with a gradient {last}"):
        run(ROW, learns=is_last())
    with pytest.raises(ValueError, match=r"the call is .* but Context\.gather"):
        Context().gather(torch.ones(1, 1, device=device)) if is_last() else run(ROW)


@on_ranks(TWO, SHARED_CARD)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_rank_that_falls_out_of_step_is_refused(device, operation):
    call = OPERATIONS[operation](ROW, device)
    call.tokens = {name: x.requires_grad_() for name, x in call.tokens.items()}

    def loss():
        return first(call.function(**sharded(call, Context()))).sum()

    losses = loss(), loss()
    with pytest.raises(ValueError, match=r"the backward of .* on rank 0, but the backward of"):
        losses[is_last()].backward()
    skipped = loss()
    with pytest.raises(ValueError, match=r"the call is the backward of .* on rank 0, but \w+ on"):
        loss() if is_last() else skipped.backward()
    check(OPERATIONS[operation](ROW, device), ROW)


@on_ranks(FOUR, NCCL)
@named(
    {
        "floats": ([0.0, 16.0], TypeError, "integers"),
        "a matrix": ([[0, 16]], TypeError, "one dimension"),
        "none": ([], ValueError, "at least one more"),
        "a late start": ([1, 16], ValueError, "expected 0"),
        "a decrease": ([0, 9, 8, 32], ValueError, "8 after 9"),
        "too few tokens": ([0, 16], ValueError, "hold 32 tokens"),
        "a sequence in two rows": ([0, 20, 32], ValueError, "lacks 16"),
    }
)
def test_bad_offsets_on_one_rank_raise_on_every_rank(device, case):
    cu_seqlens, error, message = case
    call = OPERATIONS["ssd"](Batch(2, 16), device)
    with pytest.raises(error, match=message):
        call.function(**sharded(call, Context(None, cu_seqlens if is_last() else [0, 16, 32])))


@on_ranks(TWO)
def test_other_refusals(device):
    with pytest.raises(ValueError, match="multiple of the 2 ranks"):
        Context().shard(torch.ones(1, 5))
    with pytest.raises(TypeError, match="expected a ProcessGroup"):
        Context([0, 1])
    with pytest.raises(ValueError, match="too many tokens"):
        Context().positions(1, 2**30)
    call = OPERATIONS["conv"](PACKED, device)
    with pytest.raises(ValueError, match="excludes initial_states and return_final_states"):
        call.function(**sharded(call, Context(None, [0, 8, 16])), return_final_states=True)


@on_ranks(TWO)
def test_an_error_in_nested_blocks_is_shared_once(device):
    def block(context):
        with context.agree("outer"):
            if is_last():
                raise KeyError("lost")
            context.gather(torch.ones(1, 1))

    with pytest.raises(KeyError if is_last() else RuntimeError, match="lost"):
        block(Context())
    assert Context(check=False).gather(torch.ones(1, 1)).shape == (1, 2)


@on_ranks(TWO)
def test_an_error_comes_out_while_the_others_wait_elsewhere(device):
    context, elsewhere = Context(), dist.new_group()
    if is_last():
        impatient = mock.patch("sennit.distributed._agreement._PATIENCE_SECONDS", 0.01)
        with impatient, pytest.raises(ValueError, match="pad it"):
            context.shard(torch.ones(1, 5))
    dist.barrier(elsewhere)
    if not is_last():
        with pytest.raises(ValueError, match="on rank 1: x has 5 tokens"):
            context.gather(torch.ones(1, 1))
    assert context.gather(torch.ones(1, 1)).shape == (1, 2)
