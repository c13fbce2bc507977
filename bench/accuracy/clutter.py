"""Digits among fragments of other digits, on which a map of evidence must find the digit."""

import numpy as np
from torch import Tensor


def cluttered(digits: np.ndarray, seed: int, fragments: int = 6) -> tuple[np.ndarray, np.ndarray]:
    """Place each (1, H, H) digit at random on a canvas of twice its side, among fragments.

    Returns:
        The images, and (N, 2H, 2H) masks of the smallest box around each digit's ink.
    """
    random, side = np.random.default_rng(seed), digits.shape[-1]
    piece = max(3, side * 2 // 7)
    images = np.zeros((len(digits), 1, 2 * side, 2 * side), digits.dtype)
    boxes = np.zeros((len(digits), 2 * side, 2 * side), bool)

    def paste(image: np.ndarray, part: np.ndarray) -> np.ndarray:
        placed = np.zeros_like(image)
        row, column = random.integers(2 * side - len(part) + 1, size=2)
        placed[row : row + len(part), column : column + len(part)] = part
        np.maximum(image, placed, out=image)
        return placed > 0

    for (image,), box, (digit,) in zip(images, boxes, digits, strict=True):
        ink = paste(image, digit)
        box[:] = ink.any(1)[:, None] & ink.any(0)
        for (other,) in random.choice(digits, fragments):
            row, column = random.integers(side // 7, side - side // 7 - piece + 1, size=2)
            paste(image, other[row : row + piece, column : column + piece])
    return images, boxes


def peaks_on_digit(maps: Tensor, boxes: np.ndarray) -> float:
    """Give the fraction of (N, H, W) maps whose greatest value lies in the digit's box."""
    peaks = maps.flatten(1).argmax(1).numpy()
    return float(boxes.reshape(len(boxes), -1)[np.arange(len(boxes)), peaks].mean())
