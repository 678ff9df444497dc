"""Which images rank the trials: enough of them, and none that the starting weights may have seen."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cluster.config.training import Config
from cluster.errors import RunError
from cluster.runs.trained import inherited_digests
from data_shards.manifest import ShardSet
from data_shards.selection import Selection
from pacfno.backbones import imagenet_synsets
from pacfno.pretrained import Weights

HOLDOUTS = (0.1, 0.15, 0.2, 0.25, 0.3)
WANTED_IMAGES, LEAST_IMAGES = 100, 30
MOST_OF_A_VALIDATION_CLASS = 500


class Ranking(NamedTuple):
    holdout: float  # 0 where half of the validation split ranks the trials
    images: int

    def describe(self) -> str:
        return f"{self.images:,} {'held-out training' if self.holdout else 'validation'} images"

    def for_trials(self, shards: ShardSet) -> ShardSet:
        return shards if self.holdout else PartOfValidation(shards, ranking_half(shards))

    def for_comparison(self, shards: ShardSet) -> ShardSet | None:
        """With the validation images that chose nothing, if there are any."""
        if not _has_validation(shards):
            return None
        return shards if self.holdout else PartOfValidation(shards, ~ranking_half(shards))


class PartOfValidation(ShardSet):
    """A shard set whose validation split has only the samples that `kept` marks. Nothing is written."""

    def __init__(self, whole: ShardSet, kept: np.ndarray) -> None:
        self.whole, self.part = whole, Selection(whole, "val", {"val": kept})
        self.location, self.classes, self.kind = whole.location, whole.classes, whole.kind
        self.manifest = whole.manifest.model_copy(update={"splits": whole.manifest.splits | self.part.manifest.splits})

    def _holder(self, name: str) -> ShardSet:
        return self.part if name == "val" else self.whole

    def index(self, name: str) -> np.ndarray:
        return self._holder(name).index(name)

    def sources(self, name: str) -> np.ndarray | None:
        return self._holder(name).sources(name)

    def names(self, name: str) -> Sequence[str] | None:
        return self._holder(name).names(name)

    def files(self, name: str) -> Sequence[str]:
        return self._holder(name).files(name)


def ranking_half(shards: ShardSet) -> np.ndarray:
    return shards.held_out("val", 0.5, MOST_OF_A_VALIDATION_CLASS)


def held_out(shards: ShardSet, holdout: float) -> Ranking:
    return Ranking(holdout, int(shards.held_out("train", holdout).sum()))


def choose_ranking(
    rank_on: str,
    holdout: float,
    shards: ShardSet,
    starts: Sequence[tuple[Config, Weights | None]],
    note: Callable[[str], None],
) -> Ranking:
    """`starts` are all that trials may begin from. What is refused by default is only noted if the user chose it."""
    if rank_on == "val" and (holdout or not _has_validation(shards)):
        raise RunError("--rank_on val needs a validation split, and no --holdout; leave one of them out")
    options = [held_out(shards, share) for share in ([holdout] if holdout else HOLDOUTS)]
    most = min(WANTED_IMAGES, options[-1].images)
    ranking, chosen = next(own for own in options if own.images >= most), bool(holdout) or rank_on != "auto"
    held = shards.held_out("train", ranking.holdout)
    seen = any(_knows_classes(*start, shards) or _was_trained_on(start[0], shards, "train", held) for start in starts)
    half = ranking_half(shards) if _has_validation(shards) else np.zeros(0, bool)
    if rank_on == "val" or (not chosen and half.any() and (seen or ranking.images < LEAST_IMAGES <= half.sum())):
        if not chosen:
            reason = "The starting weights may have seen the" if seen else "There are few"
            note(f"{reason} training images, so half of the validation split ranks the trials.")
        ranking = Ranking(0, int(half.sum()))
        seen = any(_was_trained_on(config, shards, "val", half) for config, _ in starts)
    if not ranking.images:
        raise RunError("no class has an image to spare for ranking the trials; add more")
    if seen or ranking.images < LEAST_IMAGES:
        flaw = "the starting weights may have seen" if seen else "chance would decide on"
        problem = f"{flaw} the {ranking.describe()} that rank the trials"
        if not chosen:
            option = "--rank_on holdout" if ranking.holdout else "--rank_on val"
            raise RunError(f"{problem}; add new images, or give {option} to sweep all the same")
        note(f"Note that {problem}.")
    return ranking


def _has_validation(shards: ShardSet) -> bool:
    return "val" in shards.manifest.splits


def _knows_classes(config: Config, weights: Weights | None, shards: ShardSet) -> bool:
    """Weights that know the classes learned them somewhere. Only a record of the images can clear them."""
    if weights is None:
        return False
    if set(shards.classes) <= set(imagenet_synsets(1000) or ()):  # a record leaves out what was learned from ImageNet
        return True
    has_record = len(inherited_digests(config)) and shards.sources("train") is not None
    return set(shards.classes) <= set(weights.classes or ()) and not has_record


def _was_trained_on(config: Config, shards: ShardSet, split: str, mask: np.ndarray) -> bool:
    sources = shards.sources(split)
    return sources is not None and bool(np.isin(sources["digest"][mask], inherited_digests(config)).any())
