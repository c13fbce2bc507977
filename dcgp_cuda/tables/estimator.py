"""The deep GP as a scikit-learn estimator."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ..data import Table
from ..data.tables import names_of
from ..errors import InputError
from .fit import regress
from .settings import RegressionSettings

_DEFAULT = RegressionSettings()


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


class DeepGPRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """The parameters are the options of `dcgp regress`; `layers=0` is the exact GP.

    Once fitted, `regressor_` also gives quantiles and log densities.
    """

    def __init__(
        self,
        layers: int = _DEFAULT.layers,
        *,
        width: int | None = None,
        inducing: int | None = None,
        steps: int | None = None,
        batch_size: int = _DEFAULT.batch_size,
        samples: int | None = None,
        learning_rate: float = _DEFAULT.learning_rate,
        kl_weight: float | None = None,
        device: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.layers, self.width, self.inducing = layers, width, inducing
        self.steps, self.batch_size, self.samples = steps, batch_size, samples
        self.learning_rate, self.kl_weight = learning_rate, kl_weight
        self.device, self.random_state = device, random_state

    def fit(self, X: Any, y: Any) -> Self:
        rows, seen = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=np.float64)
        table = Table.of(rows, seen)  # as arrays, so that every column is an input
        inputs, targets = names_of(X, "x", len(table.inputs)), names_of(y, "y", len(table.targets))
        table = replace(table, inputs=inputs, targets=targets)
        options = self.get_params()
        device, seed = options.pop("device"), _seed(options.pop("random_state"))
        plain = {name: np.asarray(value).item() for name, value in options.items()}
        settings = RegressionSettings(seed=seed, **plain)
        self.regressor_ = regress(table, settings=settings, device=device)
        self._flat_target = seen.ndim == 1
        return self

    def _rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=np.float64)

    def _like_y(self, values: Tensor) -> np.ndarray:
        return (values[:, 0] if self._flat_target else values).numpy()

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The predictive mean and, if asked, the deviation or the covariance, noise included."""
        if return_std and return_cov:
            raise InputError("ask for return_std or for return_cov, not for both")
        rows = self._rows(X)
        mean, variance = map(self._like_y, self.regressor_.predict(rows))
        if return_cov:  # (N, N), or (N, N, targets)
            covariance = self.regressor_.covariance(rows)
            return mean, (covariance[..., 0] if self._flat_target else covariance).numpy()
        return (mean, np.sqrt(variance)) if return_std else mean

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Joint draws, noise included, as (N, n_samples) or (N, targets, n_samples)."""
        rows = self._rows(X)
        draws = self.regressor_.sample(rows, n_samples, _seed(random_state))
        return self._like_y(draws.movedim(0, -1))
