"""The models as scikit-learn estimators. They write no run folder."""

from dataclasses import KW_ONLY, dataclass, field, fields, make_dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .data import Images, Reading, Table, as_images
from .data.picture_lists import are_paths
from .data.signals import MIN_SAMPLES
from .data.tables import names_of
from .errors import InputError, notify
from .images import presets
from .images.model import ImageModel
from .images.settings import Settings
from .images.tasks import task_for
from .images.train import train
from .options import Options, documented, option
from .tables.regress import regress
from .tables.settings import RegressionSettings

# Weighted rows are repeated. These bound the result, as multiples of the rows that were given.
_MAX_GROWTH, _MAX_GROWTH_IF_LARGE = 10, 2
_LARGE_BYTES = 1 << 30
_NEGLIGIBLE_WEIGHT = 0.01  # the fraction of all weight whose rows may get less than one copy each


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _parameters_of(settings: type[Options], *left_out: str) -> Any:
    """Make a dataclass with a keyword for each setting, and with that setting's help.

    A keyword's default is None, so that it can be told from a value that overrides a preset.
    `layers` alone keeps its default, and may be given by position.
    """
    declared = []
    for each in fields(settings):
        if each.name not in ("seed", *left_out):
            is_layers = each.name == "layers"
            default = (each.default or None) if is_layers else None
            parameter = field(default=default, kw_only=not is_layers, metadata=each.metadata)
            declared.append((each.name, each.type | None, parameter))  # type: ignore[operator]
    return make_dataclass("Parameters", declared, repr=False, eq=False)


# scikit-learn hands over X and y, so there is no table to read, and y holds the classes as meant.
_OF_LABELS = "target", "files", "group", "label_separator", "minus_one", "spelling", "log_targets"
_ImageParameters = _parameters_of(Settings, *_OF_LABELS)
_LOG_TARGETS = next(each for each in fields(Settings) if each.name == "log_targets")
_TableParameters = _parameters_of(RegressionSettings, "side_layer")


@dataclass(repr=False, eq=False, kw_only=True)
class _Estimator(BaseEstimator):
    device: str | None = option(None, "Where to train.", otherwise="a GPU, if there is one")
    random_state: Any = option(0, "The seed: a number, a RandomState, or None for a random one.")
    verbose: bool = option(False, "Whether to show the progress of training.")

    def _settings(self, default: Options) -> Any:
        """Give a copy of these settings with the parameters that are not None."""
        names = self.get_params().keys() & default.as_dict().keys()
        changes = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return default.updated(seed=_seed(self.random_state), **changes)


def _checked_weights(weights: Any, count: int, name: str) -> np.ndarray:
    if isinstance(weights, int | float):
        weights = [weights] * count
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name=name)
    if weights.shape != (count,):
        raise InputError(f"{name} must have the shape ({count},); found {weights.shape}")
    if weights.min() < 0:
        raise InputError(f"{name} must not be negative; found {weights.min():g}")
    return weights


def _class_weights(class_weight: Any, classes: list[Any], totals: np.ndarray) -> np.ndarray:
    """Give each class's weight. `totals` is the sum of the sample weights in each."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        return np.divide(1, totals, np.zeros_like(totals), where=totals > 0)
    if not isinstance(class_weight, dict):
        raise InputError(f"class_weight must be a dict or 'balanced'; found {class_weight!r}")
    # A fold may lack a class, so an unknown key is an error only beside a class that has none.
    unknown = [key for key in class_weight if key not in classes]
    if unknown and any(name not in class_weight for name in classes):
        raise InputError(f"class_weight has the key {unknown[0]!r}, but the classes are {classes}")
    weights = [class_weight.get(name, 1) for name in classes]
    return _checked_weights(weights, len(classes), "class_weight")


def _copies(weights: np.ndarray, labels: np.ndarray, max_rows: int, seed: int) -> np.ndarray:
    """Count the copies of each row that stand for its weight.

    The lightest rows get one copy, unless their weight is negligible or the copies would be too
    many. Fractions are rounded at random, in such a way that each class's total is kept.

    Args:
        weights: (N,), not all zero.
        labels: (N,) class indices.
        max_rows: The bound on the sum of the copies. Rounding may add one for each class.
        seed: The seed of the rounding.

    Returns:
        (N,) whole numbers. A class that has any weight keeps at least one row.
    """
    ordered = np.sort(weights)
    lightest = ordered[np.searchsorted(ordered.cumsum(), _NEGLIGIBLE_WEIGHT * ordered.sum())]
    expected = weights / max(lightest, weights.sum() / max_rows)
    random, copies = np.random.default_rng(seed), np.zeros(len(weights), np.int64)
    for label in np.unique(labels[weights > 0]):
        rows = random.permutation(np.flatnonzero(labels == label))
        copies[rows] = np.diff(np.floor(expected[rows].cumsum() + random.random()), prepend=0)
        if not copies[rows].any():
            copies[rows[weights[rows].argmax()]] = 1
    return copies


@dataclass(repr=False, eq=False)
class _ImageEstimator(_ImageParameters, _Estimator):  # type: ignore[valid-type, misc]
    """What the estimators of images share: how they read X, train and predict."""

    _: KW_ONLY
    image_shape: tuple[int, ...] | None = option(
        None,
        "The shape of the image that each row of X was flattened from, as (8, 8) or (3, 32, 32).",
        otherwise="X is not reshaped",
    )
    preset: str | None = option(
        None, "A named set of options.", choices=tuple(presets.PRESETS), otherwise="none"
    )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _are_features(self, X: np.ndarray) -> bool:
        is_open = self.image_shape is None and self.layout is None
        return is_open and X.ndim == 2 and X.shape[1] < MIN_SAMPLES

    def _pixels(self, X: np.ndarray) -> np.ndarray:
        """(N, C, H, W). Plain features are the channels of one pixel."""
        if self._are_features(X):
            return X[:, :, None, None].astype(np.float32)
        if self.image_shape is None:
            return as_images(X, layout=self.layout)
        if np.prod(self.image_shape) != X[0].size:
            raise InputError(
                f"each row of X has {X[0].size:,} values, which do not fill an image_shape of "
                f"{self.image_shape}"
            )
        return as_images(X.reshape(len(X), *self.image_shape), layout=self.layout)

    def _training_data(self, X: np.ndarray, labels: np.ndarray) -> Any:
        """Give what `train` takes. It guesses at a layout, and says so, only if that is open."""
        if self._are_features(X):
            notify(
                "The rows are too short to be signals, so they are read as plain features. If "
                "they are images, give image_shape."
            )
        elif self.image_shape is None or are_paths(X):
            return X, labels
        images = Images.of(self._pixels(X), labels, "NCHW")
        return replace(images, reading=Reading(layout=self.layout))

    def _validated(self, X: Any, y: Any, **checks: Any) -> tuple[np.ndarray, np.ndarray]:
        if not are_paths(X):
            return validate_data(self, X, y, allow_nd=True, **checks)
        y = validate_data(self, y=y, **checks)
        check_consistent_length(X, y)
        if hasattr(self, "n_features_in_"):  # from an earlier fit to an array
            del self.n_features_in_
        return np.array(list(X), object), y

    def _run_settings(self, likelihood: str) -> Settings:
        """Give the settings, with that likelihood unless one is given: y is not open to guesses."""
        settings = self._settings(presets.preset(self.preset) if self.preset else Settings())
        return settings.filled_from({"likelihood": likelihood})

    def _trained(self, X: np.ndarray, labels: np.ndarray, settings: Settings) -> ImageModel:
        data = self._training_data(X, labels)
        return train(data, settings=settings, device=self.device, progress=bool(self.verbose))

    def _prediction(self, model: ImageModel, X: Any) -> Any:
        if are_paths(X):
            return model.predict(X)
        X = validate_data(self, X, reset=False, allow_nd=True)
        images = Images(self._pixels(X), on_scale=self._are_features(X))
        if not images.on_scale:
            try:
                model.input_spec.pixel_range.factor_for(images.images)
            except InputError as error:  # a scaler's outlier in one fold must not end a search
                notify(str(error))
                images = replace(images, on_scale=True)
        return model.predict(images)


@documented
@dataclass(repr=False, eq=False)
class DeepConvGPClassifier(ClassifierMixin, _ImageEstimator):
    """A deep convolutional GP that classifies images or signals, as a scikit-learn estimator.

    It takes the options of `dcgp train`. One that is None has the preset's value, or else its
    default. The likelihood must be one for classes. X is any of these:

    - images or signals in an array, such as (N, H, W), (N, C, H, W) or (N, C, L);
    - rows, (N, features), that are flattened images if `image_shape` is given. Otherwise they are
      signals or, below 16 features, plain features in no order;
    - a list of N pictures' paths.

    Attributes:
        classes_: (classes,): the label of each column of the probabilities.
        classifier_: The fitted `ImageModel`, which also gives entropies and novelty, and can be
            saved. It takes images, and not flattened rows.
    """

    _: KW_ONLY
    class_weight: dict[Any, float] | str | None = option(
        None,
        "A dict from classes to weights, or 'balanced' to give all classes the same total weight. "
        "It multiplies the sample weights.",
        otherwise="a weight of 1 for each class",
    )

    def _weighted_rows(
        self, X: np.ndarray, classes: np.ndarray, labels: np.ndarray, sample_weight: Any, seed: int
    ) -> np.ndarray:
        """List the rows, each as often as its weight asks for."""
        given = 1 if sample_weight is None else sample_weight
        weights = _checked_weights(given, len(X), "sample_weight")
        if self.class_weight is not None:
            totals = np.bincount(labels, weights)
            weights = weights * _class_weights(self.class_weight, classes.tolist(), totals)[labels]
        if not (count := int(np.count_nonzero(weights))):
            raise InputError("the weight of every row is zero")
        growth = _MAX_GROWTH_IF_LARGE if _MAX_GROWTH * X.nbytes > _LARGE_BYTES else _MAX_GROWTH
        copies = _copies(weights, labels, growth * count, seed)
        if left_out := count - np.count_nonzero(copies):
            notify(
                f"The weights are so unequal that {left_out:,} of the lightest rows are left out, "
                "at random"
            )
        return np.arange(len(X)).repeat(copies)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train and calibrate the model.

        Args:
            X: N images, signals, rows or paths.
            y: Their classes, (N,).
            sample_weight: (N,) weights, of which only the ratios count. Rows are repeated in
                proportion to them, and a weight of zero removes a row.

        Returns:
            This estimator.
        """
        X, y = self._validated(X, y)
        check_classification_targets(y)
        settings = self._run_settings("softmax")
        if task_for(settings.likelihood).numeric:
            raise InputError(f"the {self.likelihood} likelihood is not for classes; use `train`")
        classes, labels = np.unique(y, return_inverse=True)
        if sample_weight is not None or self.class_weight is not None:
            rows = self._weighted_rows(X, classes, labels, sample_weight, settings.seed)
            X, labels = X[rows], labels[rows]
        if len(names := classes[np.unique(labels)].tolist()) < 2:
            raise InputError(f"training needs at least two classes; found one class, {names[0]!r}")
        model = self._trained(X, labels, settings)
        model.task.names = names
        self.classifier_, self.classes_ = model, classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the calibrated probability of each class.

        Args:
            X: N images, signals, rows or paths.

        Returns:
            (N, classes), in the order of `classes_`. A class that had no weight gets zero.
        """
        check_is_fitted(self)
        trained = self._prediction(self.classifier_, X).probs.numpy()
        probs = np.zeros((len(trained), len(self.classes_)))
        probs[:, np.isin(self.classes_, self.classifier_.classes)] = trained
        return probs

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: N images, signals, rows or paths.

        Returns:
            (N,) labels out of `classes_`.
        """
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


@documented
@dataclass(repr=False, eq=False)
class DeepConvGPRegressor(MultiOutputMixin, RegressorMixin, _ImageEstimator):
    """A deep convolutional GP for continuous targets of images or signals, as an estimator.

    It takes the options of `dcgp train`, and the same X as `DeepConvGPClassifier`. The likelihood
    is the gaussian one, whose noise may depend on the image.

    Attributes:
        regressor_: The fitted `ImageModel`, which also gives intervals and novelty, and can be
            saved. It takes images, and not flattened rows.
    """

    _: KW_ONLY
    log_targets: bool | None = field(default=None, metadata=_LOG_TARGETS.metadata)

    def fit(self, X: Any, y: Any) -> Self:
        """Train and calibrate the model.

        Args:
            X: N images, signals, rows or paths.
            y: Their targets, (N,) or (N, targets).

        Returns:
            This estimator.
        """
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        if len(y) < 2:
            raise InputError("training needs at least two images; found one sample")
        if (settings := self._run_settings("gaussian")).likelihood != "gaussian":
            raise InputError(f"the {self.likelihood} likelihood is not for continuous targets")
        self.regressor_ = self._trained(X, y.astype(np.float64), settings)
        self._flat_target = y.ndim == 1
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the targets.

        Args:
            X: N images, signals, rows or paths.
            return_std: Whether to return the standard deviation too, which includes the noise.

        Returns:
            The mean, which is (N,) or (N, targets) as y was. If asked, a pair of the mean and the
            standard deviation in the same shape.
        """
        check_is_fitted(self)
        estimate, column = self._prediction(self.regressor_, X), 0 if self._flat_target else ...
        mean, sd = (each[:, column].numpy() for each in (estimate.mean, estimate.sd))
        return (mean, sd) if return_std else mean


@documented
@dataclass(repr=False, eq=False)
class DeepGPRegressor(MultiOutputMixin, RegressorMixin, _TableParameters, _Estimator):  # type: ignore[valid-type, misc]
    """A deep GP for regression on a table, as a scikit-learn estimator.

    It takes the options of `dcgp regress`. One that is None has its default.

    Attributes:
        regressor_: The fitted `Regressor`, which also gives quantiles and log densities, and can
            be saved.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Train the model.

        Args:
            X: The inputs, (N, features).
            y: The targets, (N,) or (N, targets).

        Returns:
            This estimator.
        """
        rows, seen = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=np.float64)
        table = Table.of(rows, seen)  # as arrays, so that every column is an input
        inputs, targets = names_of(X, "x", len(table.inputs)), names_of(y, "y", len(table.targets))
        self.regressor_ = regress(
            replace(table, inputs=inputs, targets=targets),
            settings=self._settings(RegressionSettings()),
            device=self.device,
            progress=bool(self.verbose),
        )
        self._flat_target = seen.ndim == 1
        return self

    def _rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=np.float64)

    def _like_y(self, values: Tensor) -> np.ndarray:
        return (values[:, 0] if self._flat_target else values).numpy()

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """Predict the targets. The standard deviation and the covariance include the noise.

        Args:
            X: The inputs, (N, features).
            return_std: Whether to return the standard deviation too.
            return_cov: Whether to return the covariance between the rows too, in place of that.

        Returns:
            The mean, which is (N,) or (N, targets) as y was. If asked, a pair of the mean and the
            standard deviation in the same shape, or the covariance, (N, N) or (N, N, targets).
        """
        if return_std and return_cov:
            raise InputError("ask for return_std or for return_cov, not for both")
        rows = self._rows(X)
        mean, variance = map(self._like_y, self.regressor_.predict(rows))
        if return_cov:
            covariance = self.regressor_.covariance(rows)
            return mean, (covariance[..., 0] if self._flat_target else covariance).numpy()
        return (mean, np.sqrt(variance)) if return_std else mean

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Sample the targets of all rows jointly, noise included.

        Args:
            X: The inputs, (N, features).
            n_samples: How many samples to take.
            random_state: The seed: a number, a RandomState, or None for a random one.

        Returns:
            (N, n_samples) or, if y had columns, (N, targets, n_samples).
        """
        rows = self._rows(X)
        samples = self.regressor_.sample(rows, n_samples, _seed(random_state))
        return self._like_y(samples.movedim(0, -1))
