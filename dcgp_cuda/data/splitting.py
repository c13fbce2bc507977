"""Chooses the images to hold out, and the folds of a cross-validation.

A unit is a set of images that must not be split up: the copies of an image, or a group. Every
array here has one entry for each image.
"""

import math

import numpy as np


def units_of(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Number the units. An image with a copy in another group joins the two groups.

    Args:
        hashes: (N,) content hashes.
        groups: (N,) names of groups.

    Returns:
        (N,) whole numbers, equal within a unit.
    """
    from scipy import sparse  # slow to import

    first, second = (np.unique(each, return_inverse=True)[1] for each in (groups, hashes))
    size = 2 * len(hashes)
    links = sparse.coo_array((np.ones(len(hashes)), (first, len(hashes) + second)), (size, size))
    return sparse.csgraph.connected_components(links, directed=False)[1][first]


def first_hold_out(strata: np.ndarray, units: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Choose a fraction of each stratum's units: at least one if it has two, but never all.

    Args:
        strata: (N,) classes, or zeros.
        units: (N,) units.
        fraction: The fraction to hold out.
        seed: The seed of the choice.

    Returns:
        (N,) bool, true for the images that are held out.
    """
    from sklearn.model_selection import train_test_split  # slow to import

    distinct = np.sort(np.unique(units, return_index=True)[1])
    _, inverse, counts = np.unique(strata[distinct], return_inverse=True, return_counts=True)
    spare, classes = distinct[counts[inverse] > 1], int((counts > 1).sum())
    if not classes:
        return np.zeros(len(units), bool)
    count = min(max(math.ceil(fraction * len(spare)), classes), len(spare) - classes)
    chosen = train_test_split(spare, test_size=count, random_state=seed, stratify=strata[spare])[1]
    return np.isin(units, units[chosen])


def further_hold_out(
    strata: np.ndarray, units: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Do as `first_hold_out` for added images, but round down, so that a few all go to training."""
    random, chosen = np.random.default_rng(seed), []
    for stratum in np.unique(strata):
        own = np.unique(units[strata == stratum])
        chosen += [*random.permutation(own)[: int(fraction * len(own))]]
    return np.isin(units, chosen)


def keeping_every_class(held: np.ndarray, classes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Give a unit back to training for each class that a hold-out would take whole.

    Args:
        held: (N,) bool, true for the images that are held out.
        classes: (N,) classes.
        units: (N,) units.

    Returns:
        `held` without those units.
    """
    names, first = np.unique(classes, return_index=True)
    return held & ~np.isin(units, units[first[~np.isin(names, classes[~held])]])


def folds(classes: np.ndarray, units: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Deal the units into folds, the largest first, each to the fold that lacks its classes most.

    Args:
        classes: (N,) classes, or zeros.
        units: (N,) units.
        count: The number of folds.
        seed: The seed of the order among units of one size.

    Returns:
        (N,) folds from 0, or −1 for a unit without which some fold could not learn a class.
    """
    _, classes, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    _, units, unit_sizes = np.unique(units, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(units, kind="stable"), unit_sizes.cumsum()[:-1])
    order = np.random.default_rng(seed).permutation(len(members))
    dealt, sizes = np.zeros((count, len(class_sizes)), np.int64), np.zeros(count, np.int64)
    fold_of = np.empty(len(units), np.int64)
    for unit in order[np.argsort(-unit_sizes[order], kind="stable")]:
        own = classes[members[unit]]
        crowding = (dealt[:, own] / class_sizes[own]).sum(1)
        fold_of[members[unit]] = fold = np.lexsort((sizes, crowding))[0]
        np.add.at(dealt[fold], own, 1)
        sizes[fold] += len(own)
    for fold in range(count):
        held = fold_of == fold
        fold_of[held & ~keeping_every_class(held, classes, units)] = -1
    return fold_of
