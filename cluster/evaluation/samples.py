"""Which images an evaluation scores: never one that a model was trained on, and all others of an unsplit set."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cluster.errors import RunError
from cluster.evaluation.config import EvaluationConfig
from cluster.runs.folder import MODEL, RunFolder
from cluster.runs.identity import began_on
from cluster.runs.trained import run_data, run_folder
from data_shards import earlier, storage
from data_shards.errors import UnknownWhiteLevel
from data_shards.manifest import ShardSet
from data_shards.prepare import open_data
from data_shards.selection import Selection, among_training, digests
from pacfno.model import Model

Note = Callable[[str], None]
Masks = dict[str, np.ndarray]  # for each split


class Samples(NamedTuple):
    shards: ShardSet  # with the images under the name of `config.split`
    name: str  # for the results
    left_out: int = 0


def open_for(models: Mapping[str, Model], config: EvaluationConfig, note: Note, progress: bool) -> ShardSet:
    """Where the data's white is in doubt and the models agree on one, it is theirs."""

    def was_used(shards: ShardSet) -> bool:
        return bool(config.out and began_on(RunFolder(storage.absolute(config.out)), shards))

    try:
        return open_data(config.data, note, config, progress=progress, was_used=was_used)
    except UnknownWhiteLevel:
        levels = {model.white_level for model in models.values()} - {None}
        if len(levels) != 1:
            raise
    note(f"The deep images are read with the model's white level, {(level := levels.pop()):g}.")
    return open_data(config.data, note, config.model_copy(update={"white_level": level}), progress=progress)


def choose(
    shards: ShardSet, models: Mapping[str, Model], paths: Mapping[str, str], config: EvaluationConfig, note: Note
) -> Samples:
    """All models get the same images. `paths` has those models that were read from one."""
    if shards.manifest.cropped:
        return Samples(shards, config.split)
    splits = _splits(shards, config)
    seen = {split: np.zeros(shards.split(split).count, dtype=bool) for split in splits}
    for name, model in models.items():
        own = _seen(name, model, paths.get(name), shards, splits, config, note)
        seen = {split: seen[split] | own[split] for split in splits}
    seen = _with_groups(seen, shards)
    count, left_out = sum(map(len, seen.values())), sum(int(mask.sum()) for mask in seen.values())
    if left_out == count:
        raise RunError(f"all {count:,} images of {config.data} were used in training; give --data that is new to it")
    unsplit = shards.manifest.validation == "held out"
    if left_out:
        note(
            f"Left out {left_out:,} of {count:,} images, which were used in training; {count - left_out:,} are scored."
        )
    elif unsplit:
        note(f"{config.data} has no validation split of its own, so all {count:,} images are scored.")
    if left_out or splits != [config.split]:
        shards = Selection(shards, config.split, {split: ~mask for split, mask in seen.items()})
    return Samples(shards, "unseen" if unsplit else config.split, left_out)


def _splits(shards: ShardSet, config: EvaluationConfig) -> list[str]:
    manifest = shards.manifest
    if not shards.classes:
        raise RunError(f"{config.data} has no labels, so it cannot be scored; see `pacfno predict`")
    if config.split == "test" and "test" not in manifest.splits and manifest.validation != "test":
        raise RunError(f"{config.data} has no test split with labels; leave out --split")
    named: str = "val" if manifest.validation == "test" else config.split
    splits = list(manifest.splits) if manifest.validation == "held out" else [named]
    for split in splits:
        shards.check_sizes(split)
    return splits


def _seen(
    name: str, model: Model, path: str | None, shards: ShardSet, splits: list[str], config: EvaluationConfig, note: Note
) -> Masks:
    nothing = {split: np.zeros(shards.split(split).count, dtype=bool) for split in splits}
    if (record := model.trained_on) is not None:
        return {split: np.isin(digests(shards, split), record) for split in splits} if len(record) else nothing
    location, trained = run_data(run_folder(path), shards) if path else (None, None)
    if trained:
        return {split: among_training(shards, split, trained) for split in splits}
    if shards.manifest.validation != "held out" or location not in (None, storage.absolute(config.data)):
        note(f"{name} has no record of its training images, so none can be left out for it.")
        return nothing
    if path and location and _changed_since(location, run_folder(path) / MODEL):
        raise RunError(
            f"{name} has no record of its training images, and {config.data} has changed since it was trained on; "
            "give --data that is new to it, or train again"
        )
    note(f"{name} has no record of its training images, so it gets the fifth that releases up to 0.2.1 held out.")
    labels = np.concatenate([shards.index(split)["label"] for split in splits])
    held = earlier.held_out(labels, [own for split in splits for own in shards.names(split) or ()])
    return dict(zip(splits, np.split(~held, np.cumsum([len(own) for own in nothing.values()])[:-1]), strict=True))


def _changed_since(source: str, file: str) -> bool:
    """Whether a file was added, removed or renamed, which changes its folder's time."""
    times = (Path(folder).stat().st_mtime for folder, _, _ in os.walk(source))
    return not storage.is_remote(file) and max(times, default=0) > Path(file).stat().st_mtime


def _with_groups(seen: Masks, shards: ShardSet) -> Masks:
    """A new image of a patient who was trained on is no fair test either."""
    groups = {split: rows["group"] for split in seen if (rows := shards.sources(split)) is not None}
    if not groups:
        return seen
    used = np.concatenate([groups[split][mask] for split, mask in seen.items()])
    return {split: mask | np.isin(groups[split], used[used != 0]) for split, mask in seen.items()}
