"""Where inducing points start."""

import torch
from torch import Tensor


def cluster_centres(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """k-means over the distinct rows or, if they are too few, those rows repeated."""
    from sklearn.cluster import KMeans  # slow to import, and prediction does not need it

    distinct = rows.unique(dim=0)
    if len(distinct) <= count:
        return distinct[torch.arange(count) % len(distinct)]
    seed = int(torch.randint(2**31, (), generator=generator))
    k_means = KMeans(count, n_init=1, max_iter=10, random_state=seed).fit(distinct.numpy())
    return torch.from_numpy(k_means.cluster_centers_)
