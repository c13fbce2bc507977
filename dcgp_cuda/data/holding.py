"""Which images are held out. A unit is those that must stay on one side: copies, or a group."""

import math
from typing import NamedTuple

import numpy as np

NO_MARKS = np.empty(0, "<i8")


class Sides(NamedTuple):
    """The marks of the images that a model has met, by their use."""

    trained: np.ndarray = NO_MARKS
    validated: np.ndarray = NO_MARKS
    tested: np.ndarray = NO_MARKS


NO_SIDES = Sides()


def units_of(marks: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(N,): a copy in another group joins the two."""
    from scipy import sparse  # slow to import

    first, second = (np.unique(each, return_inverse=True)[1] for each in (groups, marks))
    size = 2 * len(marks)
    links = sparse.coo_array((np.ones(len(marks)), (first, len(marks) + second)), (size, size))
    return sparse.csgraph.connected_components(links, directed=False)[1][first]


def first_share(strata: np.ndarray, units: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """(N,) bool: a share of each stratum's units, at least one if it has two, but never all."""
    from sklearn.model_selection import train_test_split  # slow to import

    distinct = np.sort(np.unique(units, return_index=True)[1])
    _, inverse, counts = np.unique(strata[distinct], return_inverse=True, return_counts=True)
    spare, classes = distinct[counts[inverse] > 1], int((counts > 1).sum())
    if not classes:
        return np.zeros(len(units), bool)
    count = min(max(math.ceil(fraction * len(spare)), classes), len(spare) - classes)
    chosen = train_test_split(spare, test_size=count, random_state=seed, stratify=strata[spare])[1]
    return np.isin(units, units[chosen])


def further_share(strata: np.ndarray, units: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """The same for added images, rounded down, so that a few of them all go to training."""
    random, chosen = np.random.default_rng(seed), []
    for stratum in np.unique(strata):
        own = np.unique(units[strata == stratum])
        chosen += [*random.permutation(own)[: int(fraction * len(own))]]
    return np.isin(units, chosen)


def leaving_some(held: np.ndarray, classes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Rounding, or a unit of several classes, may have taken a class's last image."""
    found, first = np.unique(classes, return_index=True)
    return held & ~np.isin(units, units[first[~np.isin(found, classes[~held])]])
