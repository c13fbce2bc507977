"""Muon, the warm-up, and steps that must change nothing."""

import pytest
import torch

from dcgp_cuda.training.optimiser import Optimiser, Pace, orthogonalised


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_an_orthogonalised_matrix_keeps_its_singular_vectors(shape):
    matrix = 1e-5 * torch.randn(shape, generator=torch.manual_seed(0)).double()
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    inner = u.T @ orthogonalised(matrix) @ vh.T
    torch.testing.assert_close(inner, inner.diagonal().diag())
    assert 0.6 < inner.diagonal().min() <= inner.diagonal().max() < 1.25


def optimiser_of(pace):
    parameter = torch.nn.Parameter(torch.zeros(6, 2, 3, 3))
    return parameter.detach(), Optimiser({"z": parameter}, lambda _: pace, rate=0.1)


@torch.no_grad()
@pytest.mark.parametrize("muon", [False, True])
@pytest.mark.parametrize(("left", "share"), [(0.95, 0.5), (0.85, 1), (0.2, 0.25)])
def test_an_entry_moves_by_the_scheduled_rate(muon, left, share):
    value, optimiser = optimiser_of(Pace(2, warm_up=0.1, muon=muon))
    gradient = torch.randn(value.shape, generator=torch.manual_seed(0))
    optimiser.update({"z": gradient}, torch.tensor(left), torch.tensor(True))
    assert float(value.square().mean().sqrt()) == pytest.approx(0.2 * share, rel=0.2)
    assert (value * gradient).sum() < 0


@torch.no_grad()
@pytest.mark.parametrize("muon", [False, True])
def test_an_unsound_step_changes_nothing(muon):
    value, optimiser = optimiser_of(Pace(muon=muon))
    optimiser.update({"z": torch.ones_like(value)}, torch.tensor(0.5), torch.tensor(True))
    before = [tensor.clone() for tensor in (value, *optimiser.state().values())]
    optimiser.update({"z": value * torch.nan}, torch.tensor(0.5), torch.tensor(False))
    torch.testing.assert_close([value, *optimiser.state().values()], before, rtol=0, atol=0)
