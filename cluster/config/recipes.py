"""Recipes: YAML files of keys. One may build on another by naming it as its `base`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cluster.config import keys
from cluster.config.training import Config
from cluster.errors import RunError
from data_shards import storage
from data_shards.manifest import ShardSet
from data_shards.prepare import open_data
from pacfno.errors import suggestion

SHIPPED = {file.stem: str(file) for file in sorted(Path(__file__).parents[1].glob("recipes/*.yaml"))}
DEFAULTS = {"images": "finetune", "voxels": "wavecnet-resnet16-3d", "boxes": "wavecnet-faster-rcnn"}
HELP = (
    f"a YAML file, or {', '.join(SHIPPED)}; by default demo for the demo, finetune for images, "
    "and a WaveCNet for meshes or boxes"
)


def configure(recipe: str | None, overrides: dict[str, Any], kind: str = "images") -> Config:
    """A recipe with `overrides` laid over it. `kind` is the data's."""
    recipe = recipe or ("demo" if overrides.get("data", "demo") == "demo" else DEFAULTS[kind])
    return keys.build(Config, _values(_locate(recipe), ()) | overrides)


def configure_with_data(
    recipe: str | None, overrides: dict[str, Any], note: Callable[[str], None]
) -> tuple[Config, ShardSet]:
    """Mistakes in the options come out before the data is sharded, which may take long."""
    # The default recipe goes by the data, so until that is open the model's parts need not fit each other.
    alone = {
        key: value
        for key, value in overrides.items()
        if recipe or key not in ("model.backbone", "model.detector", "model.mode")
    }
    shards = open_data(configure(recipe, alone).data, note)
    return configure(recipe, overrides, shards.kind), shards


def _locate(recipe: str, beside: str | None = None) -> str:
    if recipe in SHIPPED:
        return SHIPPED[recipe]
    if beside and not storage.is_remote(recipe) and not recipe.startswith(("/", "~")):
        recipe = storage.join(beside.rpartition("/")[0], recipe)
    location = storage.absolute(recipe)
    if not storage.is_remote(location) and not Path(location).is_file():
        raise RunError(
            f"unknown recipe {recipe!r}{suggestion(recipe, SHIPPED)}; give a YAML file, or one that --help lists"
        )
    return location


def _values(location: str, built_on: tuple[str, ...]) -> dict[str, Any]:
    if location in built_on:
        raise RunError(f"the recipe {location} is its own base")
    values = keys.flatten(keys.read_yaml(location))
    base = values.pop("base", None)
    keys.check_names(Config, values, f" in {location}")
    return (_values(_locate(str(base), location), (*built_on, location)) if base else {}) | values
