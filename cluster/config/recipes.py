"""Recipes: YAML files of keys. One may build on another by naming it as its `base`."""

from pathlib import Path
from typing import Any

from cluster.config import keys
from cluster.config.training import Config, ignored_keys
from cluster.config.yaml_files import read_yaml
from cluster.errors import RunError
from data_shards import storage
from data_shards.prepare import data_kind
from pacfno.errors import suggestion

SHIPPED = {file.stem: str(file) for file in sorted(Path(__file__).parents[1].glob("recipes/*.yaml"))}
DEFAULTS = {"images": "robust", "voxels": "wavecnet-resnet16-3d", "boxes": "wavecnet-faster-rcnn"}
MAX_BASES = 16
HELP = (
    f"a YAML file, or {', '.join(SHIPPED)}; by default demo for the demo, robust for images, "
    "and a WaveCNet for meshes or boxes"
)


def configure(recipe: str | None, overrides: dict[str, Any]) -> Config:
    """A recipe with `overrides` laid over it. The default one goes by the kind of data, which is not yet sharded."""
    keys.check_names(Config, overrides)
    data = str(overrides.get("data", "demo"))
    files = _read(_locate(recipe or ("demo" if data == "demo" else DEFAULTS[data_kind(data)])), ())
    values = {key: value for own in files.values() for key, value in own.items()} | overrides
    chosen = {key for location, own in files.items() if location not in SHIPPED.values() for key in own}
    return _without_ignored(keys.build(Config, values), chosen | set(overrides), set(overrides))


def _without_ignored(config: Config, chosen: set[str], overridden: set[str]) -> Config:
    """A recipe's setting may be switched off by an option. One that the user chose must not do nothing."""
    values, defaults = keys.values_of(config), keys.values_of(Config())
    ignored = {key: cure for key, cure in ignored_keys(values).items() if values[key] != defaults[key]}
    for key, cure in ignored.items():
        switch = cure.split()[0].removeprefix("--")
        if key in overridden or (key in chosen and switch not in overridden):
            raise RunError(f"{key} does nothing while {switch} is {values[switch]}; remove it, or give {cure}")
    return keys.build(Config, values | {key: defaults[key] for key in ignored}) if ignored else config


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


def _read(location: str, built_on: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Each file's own values, the base's first."""
    if location in built_on:
        raise RunError(f"the recipe {location} is its own base")
    if len(built_on) > MAX_BASES:
        raise RunError(f"the recipe {built_on[0]} builds on more than {MAX_BASES} others; merge some")
    values = keys.flatten(read_yaml(location))
    base = values.pop("base", None)
    keys.check_names(Config, values, f" in {location}")
    return (_read(_locate(str(base), location), (*built_on, location)) if base else {}) | {location: values}
