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
    """Leaves the model at the optimum, and returns the value there.

    `bounds` are for parameters whose names are log_KEY.
    """
    from scipy.optimize import minimize  # slow to import

    parameters = list(model.parameters())
    start = parameters_to_vector(parameters).detach()
    limits = [
        np.log(bounds[key]) if (key := name.removeprefix("log_")) in bounds else (None, None)
        for name, parameter in model.named_parameters()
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
