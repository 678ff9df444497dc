"""The images that a run trains on: those of `data`, and those that only a teacher labels."""

from collections.abc import Callable

from cluster.config.training import Config
from cluster.errors import RunError
from data_shards.joined import Joined
from data_shards.manifest import ShardSet
from data_shards.options import SourceOptions
from data_shards.prepare import open_data


def open_training_data(
    config: Config,
    note: Callable[[str], None],
    progress: bool = True,
    was_used: Callable[[ShardSet], bool] | None = None,
) -> ShardSet:
    if not config.unlabelled:
        return open_data(config.data, note, config, progress=progress, was_used=was_used)
    labelled = open_data(config.data, note, config, progress=progress)
    options = SourceOptions(white_level=config.white_level)
    extra = open_data(config.unlabelled, note, options, unlabelled=True, progress=progress)
    if extra.kind != "images":
        raise RunError(f"{config.unlabelled} holds {extra.kind}; give --unlabelled a folder of images")
    joined = Joined(labelled, extra)
    if not joined.added:
        raise RunError(f"{config.data} has every image of {config.unlabelled} already; leave out --unlabelled")
    if joined.repeats:
        note(f"Left out {joined.repeats:,} of the unlabelled images, which {config.data} has too.")
    return joined
