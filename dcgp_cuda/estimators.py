"""The models as scikit-learn estimators. They need no run folder."""

from dataclasses import KW_ONLY, dataclass, field, fields, make_dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .data import Images, Table
from .data.tables import names_of
from .errors import InputError, notify
from .images import presets
from .images.settings import Settings
from .images.tasks import task_for
from .images.train import train
from .tables.regress import regress
from .tables.settings import RegressionSettings


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _parameters_of(settings: type, *left_out: str) -> Any:
    """Make a dataclass that has a keyword for each setting. None leaves it at its default."""
    declared: list[Any] = [
        (each.name, each.type, field(default=None))
        for each in fields(settings)
        if each.name not in ("seed", "layers", *left_out)
    ]
    return make_dataclass("Parameters", declared, repr=False, eq=False, kw_only=True)


_OF_TABLES = "target", "files", "group", "label_separator", "minus_one", "spelling"
_ImageParameters = _parameters_of(Settings, *_OF_TABLES, "log_targets")
_TableParameters = _parameters_of(RegressionSettings, "side_layer")


@dataclass(repr=False, eq=False, kw_only=True)
class _Estimator(BaseEstimator):
    device: str | None = None
    random_state: Any = 0
    verbose: bool = False  # whether to show the progress bar

    def _run_options(self, default: Any) -> dict[str, Any]:
        """Give the keywords of `train` or `regress`."""
        given = {name: value for name, value in self.get_params().items() if value is not None}
        changes = {name: given[name] for name in given.keys() & default.as_dict().keys()}
        settings = default.updated(seed=_seed(self.random_state), **changes)
        return {"settings": settings, "device": self.device, "progress": bool(self.verbose)}


@dataclass(repr=False, eq=False)
class DeepConvGPClassifier(ClassifierMixin, _ImageParameters, _Estimator):  # type: ignore[valid-type, misc]
    """For arrays of images or signals, with the options of `dcgp train`.

    With `image_shape`, such as (8, 8) or (3, 32, 32), each row of X is one flattened image. Once
    fitted, `classifier_` also gives entropies and novelty.
    """

    layers: str | None = None
    _: KW_ONLY
    image_shape: tuple[int, ...] | None = None
    preset: str | None = None

    def _images(self, X: np.ndarray, y: np.ndarray | None = None) -> Images:
        images = X.reshape(len(X), *self.image_shape) if self.image_shape else X
        return Images.of(images, y, layout=self.layout)

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(y)
        options = self._run_options(presets.preset(self.preset) if self.preset else Settings())
        if self.likelihood and task_for(self.likelihood).numeric:
            raise InputError(f"the {self.likelihood} likelihood is not for classes; use `train`")
        classes, indices = np.unique(y, return_inverse=True)
        self.classifier_, self.classes_ = train(self._images(X, indices), **options), classes
        self.classifier_.task.names = classes.tolist()
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        images = self._images(validate_data(self, X, reset=False, allow_nd=True))
        try:
            self.classifier_.input_spec.pixel_range.factor_for(images.images)
        except InputError as error:  # a scaler's outlier in one fold must not end a whole search
            notify(str(error))
            images = replace(images, on_scale=True)
        return self.classifier_.predict(images)[0].numpy()

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


@dataclass(repr=False, eq=False)
class DeepGPRegressor(MultiOutputMixin, RegressorMixin, _TableParameters, _Estimator):  # type: ignore[valid-type, misc]
    """With the options of `dcgp regress`; `layers=0` is the exact GP.

    Once fitted, `regressor_` also gives quantiles and log densities.
    """

    layers: int = RegressionSettings.layers

    def fit(self, X: Any, y: Any) -> Self:
        rows, seen = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=np.float64)
        table = Table.of(rows, seen)  # as arrays, so that every column is an input
        inputs, targets = names_of(X, "x", len(table.inputs)), names_of(y, "y", len(table.targets))
        table = replace(table, inputs=inputs, targets=targets)
        self.regressor_ = regress(table, **self._run_options(RegressionSettings()))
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
