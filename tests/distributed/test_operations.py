"""With `cp_context`, the ranks together compute what one process does."""

import random
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

import sennit
from distributed.cases import OPERATIONS, SCANS, Batch, attention, check, conv, first, sharded
from sennit.distributed import Context
from support.checks import named
from support.draws import normal
from support.ranks import ALL, FOUR, NCCL, SHARED_CARD, TWO, on_ranks

USUAL = {"rows": Batch(2, 280), "packed": Batch(1, 280, [30, 45, 1, 100, 3, 101])}
AWKWARD = {
    "a token each": Batch(2, 4),
    "two tokens each": Batch(1, 8),
    "spanning": Batch(1, 280, [5, 270, 5]),
    "cut at the edges": Batch(1, 280, [70, 70, 140]),
    "cut beside the edges": Batch(1, 280, [69, 2, 67, 3, 71, 68]),
    "empty sequences": Batch(1, 280, [0, 0, 70, 0, 30, 0, 40, 0, 0, 140, 0]),
    "packed rows": Batch(3, 40, [40, 0, 7, 33, 21, 18, 1]),
    "short packed rows": Batch(2, 4, [1, 3, 0, 4]),
}
BATCHES = USUAL | AWKWARD
SPANNING = BATCHES["spanning"]

each_operation = pytest.mark.parametrize("operation", OPERATIONS)
each_scan = pytest.mark.parametrize("operation", SCANS)


def check_with_and_without_states(operation, batch, device):
    for states in (False, True)[: 1 if operation == "attention" else 2]:
        check(OPERATIONS[operation](batch, device, states), batch)


@on_ranks(*ALL)
@each_operation
@named(USUAL)
def test_results_and_gradients_are_those_of_one_process(device, operation, case):
    check_with_and_without_states(operation, case, device)


@on_ranks(FOUR, SHARED_CARD)
@each_operation
@named(AWKWARD)
def test_shards_and_sequences_may_end_anywhere(device, operation, case):
    check_with_and_without_states(operation, case, device)


@on_ranks(FOUR)
@each_operation
def test_random_packings(device, operation):
    chance = random.Random(0)
    for _ in range(12):
        rows, width = chance.randint(1, 3), 4 * chance.randint(1, 5)
        cuts = [chance.randint(0, rows * width) for _ in range(chance.randint(0, 5))]
        cuts = sorted([*cuts, *range(0, rows * width + 1, width)])
        batch = Batch(rows, width, [end - start for start, end in pairwise(cuts)])
        check(OPERATIONS[operation](batch, device, states=True), batch)


@on_ranks(TWO, SHARED_CARD)
@each_scan
@named({"rows": Batch(2, 4200), "packed": Batch(1, 6400, [40, 6300, 60])})
def test_long_pieces_are_summarized(device, operation, case):
    call = SCANS[operation](case, device, states=True)
    if "beta" in call.tokens:
        call.tokens["beta"] -= 2
    check(call, case)


@on_ranks(FOUR)
@pytest.mark.parametrize(("operation", "length"), [("gdn", 1100), ("kda", 2048)])
def test_a_shard_inside_its_sequences_goes_in_parts(device, operation, length):
    batch = Batch(1, 4 * length)
    call = SCANS[operation](batch, device, states=True)
    call.tokens["beta"] -= 2
    with mock.patch("sennit.distributed._delta_rule._processors", return_value=12):
        check(call, batch)


@on_ranks(FOUR, SHARED_CARD)
@pytest.mark.parametrize("operation", ["kda", "gdn"])
def test_states_may_have_v_first(device, operation):
    check(SCANS[operation](SPANNING, device, states=True, v_first=True), SPANNING)


@on_ranks(FOUR, SHARED_CARD)
@pytest.mark.parametrize("operation", ["kda", "gdn"])
def test_the_delta_rule_keeps_its_options(device, operation):
    call = SCANS[operation](SPANNING, device, states=True)
    call.others |= {"scale": 0.7, "allow_neg_eigval": True}
    call.others |= {"lower_bound": -5.0} if operation == "kda" else {}
    check(call, SPANNING)

    # Gates and keys that the caller has finished, with one token that forgets everything.
    call = SCANS[operation](SPANNING, device)
    k, g, beta = (call.tokens[name] for name in ("k", "g", "beta"))
    g = -g.float().abs() / 200
    g[:, 150, 0] = -torch.inf
    call.tokens |= {"k": normalize(k, dim=-1), "g": g, "beta": beta.sigmoid()}
    call.others = {}
    check(call, SPANNING)


@on_ranks(FOUR, SHARED_CARD)
@pytest.mark.parametrize("operation", ["kda", "gdn"])
def test_beta_near_two_on_nearly_repeated_keys(device, operation):
    call = SCANS[operation](SPANNING, device, states=True)
    k = call.tokens["k"]
    call.tokens |= {"k": k[:, :1] + 0.1 * k, "beta": call.tokens["beta"] + 11}
    call.others |= {"allow_neg_eigval": True}
    check(call, SPANNING, wrt=["v", "initial_state"])


@on_ranks(FOUR)
def test_mamba_takes_tokens_of_several_dtypes(device):
    for narrow in ("C", "z"):
        call = SCANS["ssd"](SPANNING, device, states=True)
        call.tokens[narrow] = call.tokens[narrow].bfloat16()
        check(call, SPANNING, wrt=["x", "dt", "A", "B", "initial_states"])


@on_ranks(FOUR, SHARED_CARD)
@pytest.mark.parametrize("operation", [*SCANS, "conv"])
def test_only_the_states_need_be_used_or_learnt(device, operation):
    batch = Batch(2, 8)
    call = OPERATIONS[operation](batch, device, states=True)
    check(call, batch, wrt=["initial_state", "initial_states"])
    check(call, batch, wrt=["k", "v", "x", "initial_state"], uses_out=False)


@on_ranks(FOUR)
@pytest.mark.parametrize("width", [2, 3])
def test_narrower_convolutions(device, width):
    for name in ("rows", "a token each", "cut beside the edges", "short packed rows"):
        check(conv(BATCHES[name], device, states=True, width=width), BATCHES[name])


@on_ranks(TWO)
def test_final_states_out_is_filled(device):
    call, buffer = conv(Batch(2, 8), device, states=True), torch.empty(2, 16, 3)
    _, final = call.function(**sharded(call, Context()), final_states_out=buffer)
    assert final is buffer
    assert torch.equal(buffer, call.tokens["x"][..., -3:])


@on_ranks(FOUR, SHARED_CARD)
@pytest.mark.parametrize("heads", [(8, 8), (8, 1), (1, 1), (3, 3), (9, 3), (6, 2)], ids=str)
def test_attention_takes_any_numbers_of_heads(device, heads):
    for batch in (Batch(2, 40), BATCHES["packed rows"]):
        check(attention(batch, device, heads=heads[0], key_heads=heads[1]), batch)


@on_ranks(*ALL)
def test_attention_keeps_its_options(device):
    options = {"causal": False, "window_size": (50, 9), "softmax_scale": 0.2, "deterministic": True}
    for batch in (BATCHES["rows"], SPANNING):
        check(attention(batch, device, **options), batch)


@on_ranks(FOUR)
def test_attention_deals_out_sinks_and_slopes_with_their_heads(device):
    terms = {"learnable_sink": torch.arange(6.0), "alibi_slopes": torch.arange(6.0) / 20}
    batch = Batch(2, 40)
    check(attention(batch, device, heads=6, **terms), batch, [*"qkv", "learnable_sink"])


@on_ranks(TWO)
def test_ranks_with_one_seed_drop_other_weights_and_stay_in_step(device):
    torch.manual_seed(0)
    x = torch.ones(1, 20, 2, 8)
    out = sennit.flash_attn_func(x, x, x, 0.5, cp_context=(context := Context()))
    assert not torch.equal(out[:, :, 0], out[:, :, 1])
    assert len(set(context.gather(torch.rand(1, 1)).flatten().tolist())) == 1


@on_ranks(FOUR, SHARED_CARD)
@each_operation
def test_checkpointing_changes_nothing(device, operation):
    def wrap(function):
        return partial(checkpoint, function, use_reentrant=False)

    check(OPERATIONS[operation](SPANNING, device, states=True), SPANNING, wrap=wrap)


@on_ranks(FOUR, SHARED_CARD)
@each_operation
def test_autocast_is_as_if_the_activations_were_lowered(device, operation):
    call, context = OPERATIONS[operation](SPANNING, device), Context(None, SPANNING.cu_seqlens())
    arguments = sharded(call, context)
    names = [name for name in call.tokens if name in "qkvxBC"]
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        tokens = {name: arguments[name].to(dtype).detach().requires_grad_() for name in names}
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            out = first(call.function(**arguments | tokens))
        out.sum().backward()
        assert out.dtype == torch.bfloat16
        assert all(x.grad.dtype == dtype for x in tokens.values())
        results.append(out)
    assert torch.equal(*results)


@on_ranks(TWO)
def test_the_convolution_takes_any_states_and_fills_its_buffer(device):
    draw, context = normal(device, torch.bfloat16), Context()
    x, weight, states, buffer = draw(1, 8, 6), draw(8, 4), draw(1, 8, 3), draw(1, 8, 3)
    given = {"initial_states": states.float(), "final_states_out": buffer, "cp_context": context}
    out = sennit.causal_conv1d_fn(context.shard(x, 2), weight, **given)
    want = sennit.causal_conv1d_fn(x, weight, initial_states=states)
    assert torch.equal(out, context.shard(want, 2))
    assert torch.equal(buffer, x[..., -3:])


@on_ranks(FOUR)
@each_operation
def test_nan_reaches_no_other_sequence(device, operation):
    batch = Batch(1, 40, [5, 20, 15])
    call, context = OPERATIONS[operation](batch, device), Context(None, batch.cu_seqlens())
    name = next(name for name in "kx" if name in call.tokens)
    for poisoned, clean in ((slice(5, 25), slice(25, 40)), (slice(25, 40), slice(0, 25))):
        x = call.tokens[name].clone()
        x.movedim(call.token_dim, 0)[poisoned] = torch.nan
        local = context.shard(x.requires_grad_(), call.token_dim)
        out = first(call.function(**sharded(call, context) | {name: local}))
        (dx,) = torch.autograd.grad(out.square().sum(), local)
        for result in (out, dx):
            result = context.gather(result, call.token_dim).movedim(call.token_dim, 0)
            assert result[clean].isfinite().all()
            assert result[poisoned].isnan().any()


@on_ranks(FOUR)
@pytest.mark.parametrize("operation", [*SCANS, "conv"])
def test_traffic_does_not_grow_with_the_length(device, operation):
    def traffic(width):
        call = OPERATIONS[operation](Batch(1, width), device)
        call.tokens = {name: x.requires_grad_() for name, x in call.tokens.items()}
        names = ("all_gather", "all_reduce", "all_to_all_single")
        spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
        with mock.patch.multiple(dist, **spies):
            first(call.function(**sharded(call, Context()))).sum().backward()
        sent = [x for spy in spies.values() for c in spy.call_args_list for x in c.args]
        return sum(x.nbytes for x in sent if torch.is_tensor(x))

    assert traffic(16) == traffic(1600) > 100


@on_ranks(FOUR)
@each_operation
def test_a_group_may_be_part_of_the_world(device, operation):
    group, batch = dist.new_group([1, 2, 3]), Batch(2, 30, [30, 2, 28])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="does not include this process"):
            Context(group)
        return
    call, context = OPERATIONS[operation](batch, device), Context(group, [0, 30, 32, 60])
    got = context.gather(first(call.function(**sharded(call, context))), call.token_dim)
    torch.testing.assert_close(got, first(call.alone(**call.tokens, **call.others)))


@on_ranks(*ALL)
def test_positions_count_from_the_start_of_each_sequence(device):
    for batch in BATCHES.values():
        context = Context(None, batch.cu_seqlens(device))
        want = torch.cat([torch.arange(n) for n in batch.lengths or [batch.width] * batch.rows])
        got = context.positions(batch.rows, batch.width // context.size, device)
        torch.testing.assert_close(context.gather(got).cpu(), want.view(batch.rows, -1))


@on_ranks(*ALL)
def test_gather_sums_the_gradients(device):
    context, whole = Context(), torch.randn(3, 2, 8).to(device)
    x = context.shard(whole, -1).requires_grad_()
    gathered = context.gather(x, -1)
    gathered.backward(whole * (context.rank + 1))
    assert torch.equal(gathered, whole)
    torch.testing.assert_close(x.grad, x.detach() * sum(range(context.size + 1)))


@on_ranks(TWO)
@each_operation
def test_a_context_serves_training_after_inference(device, operation):
    call, context = OPERATIONS[operation](SPANNING, device), Context(None, SPANNING.cu_seqlens())
    with torch.inference_mode():
        want = first(call.function(**sharded(call, context)))
    call.tokens = {name: x.requires_grad_() for name, x in call.tokens.items()}
    got = first(call.function(**sharded(call, context)))
    assert torch.equal(got, want)
    got.mul_(2).sum().backward()


@on_ranks(NCCL)
@pytest.mark.parametrize("operation", [*SCANS, "conv"])
def test_a_call_can_be_captured_in_a_graph(device, operation):
    call, context = OPERATIONS[operation](SPANNING, device), Context(None, SPANNING.cu_seqlens())
    arguments, graph = sharded(call, context), torch.cuda.CUDAGraph()
    want = first(call.function(**arguments))
    with torch.cuda.graph(graph):
        got = first(call.function(**arguments))
    graph.replay()
    assert torch.equal(got, want)


def test_a_context_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        sennit.distributed.Context()
