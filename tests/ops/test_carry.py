"""The operation that carries a state through the summaries of a sequence's pieces."""

import pytest
import torch

from sennit._ops.carry import carry_states


def exact(transitions, added, state, links, reverse):
    entering, state = torch.empty_like(added, dtype=torch.float64), state.double()
    for step in range(added.shape[1])[:: -1 if reverse else 1]:
        entering[:, step], weights = state, transitions[:, step].double()
        carried = weights * state if weights.shape[-1] == 1 else weights @ state
        state = carried.where(links[step, :, None, None] != 0, 0) + added[:, step]
    return entering, state


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("square", "rows", "columns"), [(128, 128, 128), (1, 24, 40), (13, 13, 37), (200, 200, 8)]
)
def test_states_follow_their_steps(device, square, rows, columns, reverse):
    generator = torch.Generator().manual_seed(0)
    transitions = torch.randn(2, 9, 3, square, square, generator=generator) / square**0.5
    added = torch.randn(2, 9, 3, rows, columns, generator=generator)
    first = torch.randn(1, 3, rows, columns, generator=generator).expand(2, -1, -1, -1)
    links = torch.ones(9, 3, dtype=torch.int32)
    links[4, 1], added[:, 5 if reverse else 3, 1, 0] = 0, torch.nan
    given = (transitions.mT if reverse else transitions, added, first, links)
    got = carry_states(*(x.to(device) for x in given), reverse, True, True)
    for ours, want in zip(got, exact(*given, reverse), strict=True):
        assert torch.equal(ours.isnan().cpu(), want.isnan())
        assert (ours.cpu() - want).nan_to_num().norm() < 2e-5 * want.nan_to_num().norm()
    assert got[1].isfinite().all()
    steps = [x[:, :3].to(device) for x in given[:2]]
    from_zeros = carry_states(*steps, torch.zeros_like(got[1]), None, reverse, True, True)
    for alone, wanted in enumerate([(True, False), (False, True)]):
        assert torch.equal(
            carry_states(*steps, None, None, reverse, *wanted)[alone], from_zeros[alone]
        )


def test_a_transition_must_fit_the_state():
    states = torch.zeros(1, 1, 1, 4, 8)
    with pytest.raises(ValueError, match=r"transitions are \[4, 8\] for 4 rows"):
        carry_states(states, states, states[0], None, False, True, True)


@pytest.mark.sanitizer
@pytest.mark.parametrize("square", [1, 13])
def test_ragged_blocks_stay_in_bounds(square):
    test_states_follow_their_steps("cuda", square, 13, 37, reverse=True)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_torchs_switch_for_fp32_products_changes_no_bit(precision, device):
    steps = torch.randn(2, 1, 3, 2, 128, 128, generator=torch.Generator().manual_seed(0)).to(device)
    want = carry_states(*steps, None, None, False, False, True)[1]
    torch.set_float32_matmul_precision(precision)
    try:
        got = carry_states(*steps, None, None, False, False, True)[1]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(got, want)
