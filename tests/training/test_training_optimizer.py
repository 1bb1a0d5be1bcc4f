import copy

import pytest
import torch
from torch import nn

from lasar.training.optimizer import MAX_SKIPS_IN_A_ROW, MOMENTUM, WEIGHT_DECAY, Optimizer


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8), nn.Tanh(), nn.Linear(8, 24))


def matrices(module):
    return [parameter for parameter in module.parameters() if parameter.ndim == 2]


def loss_of(module):
    return module(torch.randn(64, 8, generator=torch.Generator().manual_seed(1))).square().mean()


def test_matrices_move_as_under_torch_muon():
    ours = network()
    for layer in ours[::2]:
        layer.bias.requires_grad_(False)
    ours.unused = nn.Parameter(torch.zeros(1))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizer = Optimizer(ours, matrices(ours), steps=20, learning_rate=0.01)
    muon = torch.optim.Muon(matrices(theirs), 0.01, WEIGHT_DECAY, MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        optimizer.step(loss_of(ours))
        muon.zero_grad()
        loss_of(theirs).backward()
        muon.step()
    for mine, expected, before in zip(*map(matrices, (ours, theirs, start)), strict=True):
        assert (mine - expected).norm() < 0.1 * (expected - before).norm()  # torch iterates in bfloat16


@pytest.mark.parametrize(
    "spoil",
    [lambda loss: loss * torch.nan, lambda loss: loss + torch.inf, lambda loss: (0 * loss).sqrt()],
    ids=["nan", "infinite loss with finite gradients", "finite loss with infinite gradients"],
)
def test_a_step_that_is_not_finite_leaves_no_trace(spoil):
    clean, spoiled = network(), network()
    for module in (clean, spoiled):
        optimizer = Optimizer(module, matrices(module), steps=10, learning_rate=0.01)
        assert optimizer.step(loss_of(module))
        if module is spoiled:
            assert not optimizer.step(spoil(loss_of(module)))
        assert optimizer.step(loss_of(module))
    torch.testing.assert_close(spoiled.state_dict(), clean.state_dict(), rtol=0, atol=0)


def test_divergence_ends_the_run():
    module = network()
    optimizer = Optimizer(module, matrices(module), steps=100, learning_rate=0.01)
    for _ in range(MAX_SKIPS_IN_A_ROW - 1):
        optimizer.step(loss_of(module) * torch.nan)
    with pytest.raises(FloatingPointError, match="diverged"):
        optimizer.step(loss_of(module) * torch.nan)
