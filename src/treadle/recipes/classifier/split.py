"""The validation split: stratified, and with twins on the same side, so that it measures more than memory."""

from collections.abc import Iterable

import numpy as np
import xxhash

import treadle
from treadle.recipes.classifier.settings import Data

DEFAULT_FRACTION = 0.2
MAX_DEFAULT_EXAMPLES = 50_000
FEW_INPUTS = 30


def row_keys(columns: Iterable[np.ndarray]) -> np.ndarray:
    """A 64-bit hash of each row of these columns, equal for equal rows."""
    keys = np.zeros(1, np.uint64)
    for column in columns:
        # Neither the sign of zero nor the bits of a NaN may tell rows apart.
        bits = np.where(np.isnan(column), np.nan, column + 0.0).view(np.uint64)
        keys = keys ^ bits
        for _ in range(2):
            keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9) + np.uint64(1)
    return keys


def image_keys(pixels: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each image."""
    return np.array([xxhash.xxh3_64_intdigest(image.tobytes()) for image in pixels], np.uint64)


def are_few(keys: np.ndarray) -> bool:
    """Whether the rows are repeats of a handful of inputs, which new rows will repeat as well."""
    if len(np.unique(keys[:10_000])) >= FEW_INPUTS:
        return False
    distinct = len(np.unique(keys))
    return distinct < FEW_INPUTS and len(keys) >= 5 * distinct


def hold_out(keys: np.ndarray, target: np.ndarray, data: Data, *, classes: bool) -> np.ndarray:
    """Which examples to validate on. Equal `keys` stay together, and no class is held out whole.

    Groups are shuffled, sorted by target and dealt out in turn, so that every fold sees the whole range.
    """
    fraction = data.val_fraction
    if fraction is None:
        fraction = min(DEFAULT_FRACTION, MAX_DEFAULT_EXAMPLES / len(keys))
    if data.val is not None or fraction == 0:
        return np.zeros(len(keys), bool)
    folds = int(1 / fraction + 1e-9)
    if data.fold >= folds:
        raise treadle.InputError(f"data.fold must be 0 to {folds - 1} when {fraction:.3g} of the data is held out.")

    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    # Starting from file order makes the split independent of how the keys came about.
    order = np.argsort(first)[np.random.default_rng(data.split_seed).permutation(len(first))]
    strata = target[first[order]]
    if not classes:  # Sorting by the exact value would leave nothing to the seed.
        strata = np.searchsorted(np.quantile(strata, np.linspace(0, 1, 11)[1:-1]), strata)
    order = order[np.argsort(strata, kind="stable")]
    turn = np.empty(len(first))
    turn[order] = (np.arange(len(first)) + 0.5) * fraction % 1 // fraction
    held = (turn == data.fold)[group]
    if classes:
        untrained = ~np.isin(target, target[~held])
        held &= ~np.isin(group, group[untrained])
    if held.all() or not held.any():
        raise treadle.InputError(
            f"{data.train} has too few distinct examples ({len(first)}) to hold any out. "
            "Add more, give data.val=FILE, or set data.val_fraction=0."
        )
    return held
