"""Unbalanced classes: saying so, and deciding on logit adjustment (Menon et al., ICLR 2021)."""

from collections.abc import Callable

import numpy as np

from cluster.config.training import Config
from data_shards.manifest import ShardSet

UNBALANCED = 5  # the commonest class over the rarest


def class_counts(shards: ShardSet) -> np.ndarray:
    """Of the labelled training samples."""
    labels = shards.index("train")["label"]
    return np.bincount(labels[labels >= 0], minlength=len(shards.classes))


def with_balance(config: Config, shards: ShardSet, note: Callable[[str], None]) -> Config:
    """With `balance` as true or false."""
    if shards.kind == "boxes":
        return config
    counts = class_counts(shards)
    if not counts.any():  # only a teacher labels the images
        return config.model_copy(update={"balance": False})
    common, rare = counts.argmax(), np.where(counts > 0, counts, counts.max() + 1).argmin()
    unbalanced = bool(counts[common] >= UNBALANCED * counts[rare])
    balance = unbalanced if config.balance == "auto" else config.balance
    if unbalanced:
        cure = (
            "The loss makes up for that by logit adjustment; --balance false turns it off."
            if balance
            else "To make rare classes count as much as common ones, give --balance true."
        )
        note(
            f"The classes are unbalanced: {shards.classes[common]} has {counts[common]:,} training samples, "
            f"and {shards.classes[rare]} has {counts[rare]:,}. {cure}"
        )
    return config.model_copy(update={"balance": balance})
