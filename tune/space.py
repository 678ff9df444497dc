"""The search space: which keys vary, over what, and when a key does nothing."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from cluster.config import keys
from cluster.config.training import Config
from cluster.config.yaml_files import read_yaml
from cluster.errors import RunError
from data_shards import storage
from pacfno.fronts import find_front, unused_options
from pacfno.parts import import_part, is_part
from tune.config import CostConfig

WAVELETS = [None, "haar", "ch2.2", "ch3.3", "ch4.4", "ch5.5", "db2", "db3", "db4"]
# All trials share these.
FIXED = ("data", "unlabelled", "out", "workers", "holdout", "track", "model.sr", "model.detector", "model.task")
WEIGHT_KEYS = ("model.backbone", "model.pretrained", "model.size")  # their weights are fetched in advance
PART_KEYS = ("model.backbone", "model.front", "loss", "augment.transform")
# Whether other keys matter depends on these, so they are drawn first.
DECIDING = (
    "model.front", "stage1.epochs", "stage2.epochs", "stage1.backbone_lr", "stage2.backbone_lr", "degrade.probability",
)  # fmt: skip
RATE_SPAN = 10  # the default space has learning rates from the recipe's over this to the recipe's times this
SMALLEST_CROP, MOST_STRENGTH = 0.2, 4


@dataclass(frozen=True)
class Space:
    """Optuna's choices must be plain values, so a choice that is a list is held as JSON."""

    distributions: dict[str, BaseDistribution]
    base: dict[str, Any]  # the recipe's values
    new_head: bool = True
    is_default: bool = False

    def choices(self, key: str) -> list[Any]:
        found = self.distributions.get(key)
        return [self.base[key], *found.choices] if isinstance(found, CategoricalDistribution) else [self.base[key]]

    def import_parts(self) -> None:
        """The user's own code that any trial is built from."""
        for name in (name for key in PART_KEYS for name in self.choices(key) if name and is_part(name)):
            import_part(name)

    def first(self) -> dict[str, Any]:
        """The recipe's own values, as far as they matter."""
        values = {key: self.base[key] for key in self.distributions if self.matters(key, self.base)}
        return {
            key: self.base[key.replace("backbone_", "")] if key.endswith("backbone_lr") and value is None else value
            for key, value in values.items()
        }

    def within(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that the space contains, as Optuna holds them."""
        held = {key: _plain(value) for key, value in values.items()}
        return {key: value for key, value in held.items() if _contains(self.distributions[key], value)}

    def clipped(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """With each number brought into its range."""
        ranges = {key: own for key, own in self.distributions.items() if isinstance(own, FloatDistribution)}
        return {
            key: min(max(value, ranges[key].low), ranges[key].high) if key in ranges else value
            for key, value in values.items()
        }

    def draw(self, trial: optuna.Trial, only: Mapping[str, Any] | None = None) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key in sorted(
            self.distributions, key=lambda key: DECIDING.index(key) if key in DECIDING else len(DECIDING)
        ):
            if (only is None or key in only) and self.matters(key, self.base | values):
                value = _suggest(trial, key, self.distributions[key])
                values[key] = json.loads(value) if isinstance(self.base[key], list) else value
        return values

    def matters(self, key: str, values: Mapping[str, Any]) -> bool:
        section, _, name = key.partition(".")
        front = find_front(values["model.front"])
        if section in ("stage1", "stage2") and name != "epochs":
            uses_lr = front.trainable or self.new_head or values[f"{section}.backbone_lr"] is None
            return bool(values[f"{section}.epochs"]) and (name != "lr" or uses_lr)
        if section == "degrade" and name != "probability":
            return bool(values["degrade.probability"])
        if section == "model":
            return name not in unused_options(values["model.front"])
        return {"optimizer.front_lr_scale": front.trainable, "optimizer.spectral_lr_scale": front.spectral}.get(
            key, True
        )

    def describe(self) -> dict[str, str]:
        return {f"space.{key}": optuna.distributions.distribution_to_json(d) for key, d in self.distributions.items()}


def default_ranges(config: Config, convertible: bool) -> dict[str, Any]:
    """n, m, the wavelet, the learning rates, and the augmentation that depends on what the pictures show."""
    ranges: dict[str, Any] = {"model.stages": [1, 2, 4], "model.branches": [1, 2, 4]}
    if convertible:
        ranges["model.wavelet"] = WAVELETS
    backbone_lr = config.stage2.lr if config.stage2.backbone_lr is None else config.stage2.backbone_lr
    for key, rate in (
        ("stage1.lr", config.stage1.lr),
        ("stage2.lr", config.stage2.lr),
        ("stage2.backbone_lr", backbone_lr),
    ):
        if rate:  # a frozen backbone stays so
            ranges[key] = {"low": rate / RATE_SPAN, "high": rate * RATE_SPAN, "log": True}
    ranges["augment.flip"] = [True, False]
    if config.model.kind == "images":
        ranges["augment.smallest_crop"] = {"low": min(config.augment.smallest_crop, SMALLEST_CROP), "high": 1}
        strength = config.degrade.strength
        ranges["degrade.strength"] = {"low": strength / 3, "high": min(2 * strength, MOST_STRENGTH), "log": True}
    return ranges


def read_space(file: str) -> tuple[dict[str, Any], CostConfig | None]:
    """`key: [a, b]` for choices, `key: {low: a, high: b, log: true}` for a range, and perhaps a `cost`."""
    ranges: dict[str, Any] = {}
    cost: dict[str, Any] = {}
    for path, value in keys.flatten(read_yaml(storage.absolute(file))).items():
        key, _, bound = path.rpartition(".")
        if "cost" in (key, path):
            cost[bound if key else "measure"] = value
        elif key in dict(keys.fields(Config)):
            ranges.setdefault(key, {})[bound] = value
        else:
            ranges[path] = value
    keys.check_names(Config, ranges, f" in {file}")
    if not ranges:
        raise RunError(f"{file} searches nothing; give each key a list of choices, or low and high")
    keys.check_names(CostConfig, cost, f" under cost in {file}")
    return ranges, keys.build(CostConfig, cost) if cost else None


def build_distributions(ranges: Mapping[str, Any], config: Config) -> dict[str, BaseDistribution]:
    base = keys.values_of(config)

    def checked(key: str, value: Any) -> Any:
        return keys.values_of(keys.build(Config, base | {key: value}))[key]

    distributions: dict[str, BaseDistribution] = {}
    for key, given in ranges.items():
        if key in FIXED:
            raise RunError(f"{key} cannot be searched, since all trials share it; give it as --{key}")
        if isinstance(given, list) and given:
            distributions[key] = CategoricalDistribution(
                list(dict.fromkeys(_plain(checked(key, value)) for value in given))
            )
            continue
        if (
            not isinstance(given, dict)
            or not {"low", "high"} <= set(given) <= {"low", "high", "log"}
            or key in WEIGHT_KEYS
        ):
            raise RunError(
                f"the space has no values for {key}; give a list like [a, b], or for a number "
                f"{{low: a, high: b, log: true}}"
            )
        low, high, log = checked(key, given["low"]), checked(key, given["high"]), given.get("log", False)
        if type(low) not in (int, float) or type(high) not in (int, float) or not low < high or (log and low <= 0):
            raise RunError(
                f"the range of {key} is empty; low and high must be numbers in that order, and above 0 on a log scale"
            )
        distributions[key] = (
            IntDistribution(low, high, log=log) if type(low) is int else FloatDistribution(low, high, log=log)
        )
    return distributions


def _plain(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list) else value


def _contains(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return value is not None and bool(distribution.low <= value <= distribution.high)


def _suggest(trial: optuna.Trial, key: str, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(key, distribution.choices)
    suggest = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    return suggest(key, distribution.low, distribution.high, log=distribution.log)
