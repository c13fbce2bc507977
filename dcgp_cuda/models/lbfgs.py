"""L-BFGS for models that take all of their data at once."""

import math
from collections.abc import Callable

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def maximise(
    model: nn.Module,
    objective: Callable[[], Tensor],
    iterations: int,
    bounds: dict[str, tuple[float, float]],
) -> float:
    """Maximise an objective over a model's parameters that require a gradient, in place.

    Args:
        model: The model.
        objective: Computes the 0-d value from the model's present parameters.
        iterations: The most iterations to take.
        bounds: By KEY, the least and greatest value whose logarithm is a parameter named log_KEY.

    Returns:
        The objective's value at the optimum.
    """
    from scipy.optimize import minimize  # slow to import

    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    named = dict(sorted(named.items(), key=lambda item: "." not in item[0]))  # the kernel's first
    parameters = list(named.values())
    start = parameters_to_vector(parameters).detach()
    limits = [
        np.log(bounds[key]) if (key := name.rpartition("log_")[2]) in bounds else (None, None)
        for name, parameter in named.items()
        for _ in range(parameter.numel())
    ]

    @torch.enable_grad()
    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        vector_to_parameters(start.new_tensor(point), parameters)
        try:
            loss = -objective()
        except torch.linalg.LinAlgError:
            return math.inf, np.zeros_like(point)  # the search ends at the last good point
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)])
        return loss.item(), gradient.cpu().numpy()

    # SciPy's BLAS has threads of its own, which would spin on the cores that torch needs.
    with ThreadpoolController().select(threading_layer="pthreads").limit(limits=1):
        result = minimize(
            loss_and_gradient,
            start.cpu().numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=limits,
            options={"maxiter": iterations},
        )
    with torch.no_grad():
        vector_to_parameters(start.new_tensor(result.x), parameters)
        return float(objective())
