"""A lower-triangular factor S, between its square form and its packed one."""

import torch
from torch import Tensor


def _below_diagonal(m: int, device: torch.device) -> Tensor:
    rows, columns = torch.tril_indices(m, m, -1, device=device)
    return rows * m + columns


def split_factor(q_sqrt: Tensor) -> tuple[Tensor, Tensor]:
    """Pack lower-triangular matrices.

    Args:
        q_sqrt: (R, M, M). What lies above the diagonal is ignored.

    Returns:
        The diagonals, (R, M), and what lies below them, row by row, (R, M(M − 1)/2).
    """
    below = _below_diagonal(q_sqrt.shape[-1], q_sqrt.device).expand(len(q_sqrt), -1)
    return q_sqrt.diagonal(dim1=1, dim2=2), q_sqrt.flatten(1).gather(1, below)


def join_factor(q_diag: Tensor, q_lower: Tensor) -> Tensor:
    """Unpack lower-triangular matrices. This is the inverse of `split_factor`.

    Args:
        q_diag: The diagonals, (R, M).
        q_lower: What lies below them, row by row, (R, M(M − 1)/2).

    Returns:
        The matrices, (R, M, M).
    """
    r, m = q_diag.shape
    below = _below_diagonal(m, q_diag.device).expand(r, -1)
    return torch.diag_embed(q_diag).flatten(1).scatter(1, below, q_lower).view(r, m, m)
