"""Recipes: YAML files of keys. One may build on another by naming it as its `base`."""

from pathlib import Path
from typing import Any

from cluster import keys
from cluster.config import Config
from cluster.errors import RunError
from data_shards import storage
from pacfno.errors import suggestion

SHIPPED = {file.stem: str(file) for file in sorted(Path(__file__).parent.glob("*.yaml"))}
HELP = f"{', '.join(SHIPPED)}, or a YAML file; by default demo for the demo, and finetune for other data"


def configure(recipe: str | None, overrides: dict[str, Any]) -> Config:
    """A recipe with `overrides` laid over it."""
    recipe = recipe or ("demo" if overrides.get("data", "demo") == "demo" else "finetune")
    return keys.build(Config, _values(_locate(recipe), ()) | overrides)


def _locate(recipe: str, beside: str | None = None) -> str:
    if recipe in SHIPPED:
        return SHIPPED[recipe]
    if beside and not storage.is_remote(recipe) and not recipe.startswith(("/", "~")):
        recipe = storage.join(beside.rpartition("/")[0], recipe)
    location = storage.absolute(recipe)
    if not storage.is_remote(location) and not Path(location).is_file():
        raise RunError(
            f"unknown recipe {recipe!r}{suggestion(recipe, SHIPPED)}; use {', '.join(SHIPPED)}, or a YAML file"
        )
    return location


def _values(location: str, built_on: tuple[str, ...]) -> dict[str, Any]:
    if location in built_on:
        raise RunError(f"the recipe {location} is its own base")
    values = keys.flatten(keys.read_yaml(location))
    base = values.pop("base", None)
    keys.check_names(Config, values, f" in {location}")
    return (_values(_locate(str(base), location), (*built_on, location)) if base else {}) | values
