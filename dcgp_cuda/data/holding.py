"""Which images are held out."""

import math

import numpy as np


def held_rows(labels: np.ndarray, marks: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """(N,) bool: a share of each class's distinct images, with their copies, but never all."""
    from sklearn.model_selection import train_test_split  # slow to import

    if labels.ndim == 2:  # numbers are not stratified
        labels = np.zeros(len(labels))
    distinct = np.sort(np.unique(marks, return_index=True)[1])
    _, inverse, counts = np.unique(labels[distinct], return_inverse=True, return_counts=True)
    spare, classes = distinct[counts[inverse] > 1], int((counts > 1).sum())
    if not classes:
        return np.zeros(len(labels), bool)
    count = min(max(math.ceil(fraction * len(spare)), classes), len(spare) - classes)
    chosen = train_test_split(spare, test_size=count, random_state=seed, stratify=labels[spare])[1]
    held = np.isin(marks, marks[chosen])
    # Rounding, or a copy under another label, may have taken a class's last image.
    found, first = np.unique(labels, return_index=True)
    return held & ~np.isin(marks, marks[first[~np.isin(found, labels[~held])]])
