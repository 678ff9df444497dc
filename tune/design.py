"""All that decides a sweep's trials and their order, settled before any of them starts."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cluster.config import keys
from cluster.config.training import Config
from cluster.errors import RunError
from cluster.events import ignore, notes_to
from cluster.runs.folder import STUDY, RunFolder
from cluster.runs.identity import Identity, choose_folder, stored_identity, training_identity, training_sizes
from cluster.runs.models import starting_weights
from cluster.tasks import find_task
from cluster.training.plan import TrainingPlan, check_model, model_name, plan_training
from data_shards.manifest import ShardSet
from pacfno.creation import create_model
from pacfno.errors import ModelError
from pacfno.pretrained import Weights
from tune.config import CostConfig, SweepConfig
from tune.objective import Objective
from tune.ranking import HOLDOUTS, Ranking, choose_ranking, held_out
from tune.space import WEIGHT_KEYS, Space, build_distributions, default_ranges, read_space

Starts = dict[tuple[Any, ...], tuple[Config, Weights | None]]  # by the values of WEIGHT_KEYS
RULES = ("objective", "metric", "rank_on")


@dataclass(frozen=True)
class Design:
    plan: TrainingPlan  # of the recipe's own trial
    space: Space
    starts: Starts
    objective: Objective
    ranking: Ranking
    identity: Identity
    recovers: bool = True  # converted backbones

    @property
    def config(self) -> Config:
        return self.plan.requested

    def weights_for(self, values: Mapping[str, Any]) -> Weights | None:
        return self.starts[tuple(values[key] for key in WEIGHT_KEYS)][1]

    def scored_alike(self, plan: TrainingPlan) -> TrainingPlan:
        """Whatever a trial trains on, it is validated on the same pictures as the others."""
        return replace(
            plan,
            shards=self.ranking.for_trials(self.plan.shards),
            resolutions=self.objective.resolutions,
            validation_degrade=self.plan.validation_degrade,
            curve_at=plan.curve_at if plan.config.selects else frozenset(),
        )

    def choose_folder(self) -> RunFolder:
        return choose_folder(self.config.out, "sweeps", model_name(self.config), self.identity)


class Designer:
    """Checks at once what does not depend on the data, so that a mistake need not wait for sharding."""

    def __init__(self, recipe: Config, options: SweepConfig) -> None:
        self.recipe, self.options, base = recipe, options, keys.values_of(recipe)
        self.cost: CostConfig | None = None
        if options.space:
            ranges, self.cost = read_space(options.space)
        else:
            ranges = default_ranges(recipe, _is_convertible(recipe))
        if options.objective == "native" and not find_task(recipe.model).varies_in_size:
            raise RunError("--objective native is for image classification; leave it out")
        self.space = Space(build_distributions(ranges, recipe), base, is_default=not options.space)
        self.space.import_parts()  # so that the trials' processes are told where they lie
        self.starts = _fetch_weights(self.space)
        self.weights = self.starts[tuple(base[key] for key in WEIGHT_KEYS)][1]
        check_model(recipe, self.weights)

    def design(self, shards: ShardSet, note: Callable[[str], None]) -> Design:
        recipe, options = self.recipe, self.options
        can_hold_out = "train" in shards.manifest.splits and held_out(shards, HOLDOUTS[0]).images
        plan = self._plan(shards, recipe.holdout or (HOLDOUTS[0] if can_hold_out else 0), note)
        if earlier := self._earlier(plan):
            return earlier
        ranking = choose_ranking(options.rank_on, recipe.holdout, shards, list(self.starts.values()), note)
        if ranking.holdout != plan.config.holdout:
            plan = self._plan(shards, ranking.holdout, notes_to(ignore))
        is_native = options.objective == "native" or (options.objective == "auto" and _trains_for_native(plan))
        metric = "ap" if recipe.model.detector else options.metric
        degraded = plan.validation_degrade.probability > 0
        objective = Objective(() if is_native else plan.resolutions, metric, degraded, self.cost)
        space = _narrowed(self.space, plan)
        identity = self._identity(plan, space, objective=objective.describe(), space=sorted(space.distributions))
        return Design(plan, space, self.starts, objective, ranking, identity)

    def _earlier(self, plan: TrainingPlan) -> Design | None:
        """A sweep that 0.2.1 began goes on under its own rules, since its scores compare with no others."""
        if any(getattr(self.options, key) != SweepConfig.model_fields[key].default for key in RULES) or self.cost:
            return None
        searched = self.space.distributions
        if self.space.is_default:
            searched = {key: own for key, own in searched.items() if key.startswith(("model.", "stage"))}
        space = _narrowed(Space(searched, self.space.base), plan)
        objective = Objective(plan.resolutions, "ap" if self.recipe.model.detector else "top1")
        ranking = held_out(plan.shards, plan.config.holdout)
        design = Design(plan, space, self.starts, objective, ranking, self._identity(plan, space), recovers=False)
        folder = design.choose_folder()
        stored = stored_identity(folder) or {}
        return design if folder.has(STUDY) and stored and "objective" not in stored else None

    def _plan(self, shards: ShardSet, holdout: float, note: Callable[[str], None]) -> TrainingPlan:
        return plan_training(self.recipe.model_copy(update={"holdout": holdout}), shards, self.weights, note)

    def _identity(self, plan: TrainingPlan, searched: Space, **more: Any) -> Identity:
        weights = (own for _, own in self.starts.values())
        return training_identity(plan.requested, plan.shards, *weights, command="sweep", **searched.describe(), **more)


def _trains_for_native(plan: TrainingPlan) -> bool:
    """Whether stage 2 trains at the images' own sizes, and most are smaller than the model's."""
    config, sides = plan.config, training_sizes(plan.config, plan.shards)
    applies = config.stage2.epochs and find_task(config.model).varies_in_size
    return bool(applies and sides and sides.median < plan.resolutions[-1])


def _is_convertible(config: Config) -> bool:
    """Whether the wavelet, or its absence, is free to vary."""
    if config.model.mode != "low":
        return False
    try:
        create_model(config.model.model_copy(update={"front": "resize", "wavelet": "haar"}), ["any"])
    except ModelError:
        return False
    return True


def _fetch_weights(space: Space) -> Starts:
    combinations = set(itertools.product(*map(space.choices, WEIGHT_KEYS)))
    configs = {
        values: keys.build(Config, space.base | dict(zip(WEIGHT_KEYS, values, strict=True))) for values in combinations
    }
    return {values: (config, starting_weights(config.model, config.trust_code)) for values, config in configs.items()}


def _narrowed(space: Space, plan: TrainingPlan) -> Space:
    """Without the keys that do nothing in any trial."""
    varies = set(space.distributions)
    space = replace(space, new_head=bool(varies & set(WEIGHT_KEYS)) or plan.new_head)
    # Where a deciding key is searched too, suppose the value under which most keys matter.
    hopeful = {"model.front": "pacfno", "stage1.epochs": 1, "stage2.epochs": 1, "degrade.probability": 1}
    values = space.base | {key: value for key, value in hopeful.items() if key in varies}
    values |= {f"stage{n}.backbone_lr": 1.0 for n in (1, 2) if f"stage{n}.backbone_lr" in varies}
    kept = {key: distribution for key, distribution in space.distributions.items() if space.matters(key, values)}
    if not kept:
        raise RunError(f"no key of the space ({', '.join(varies)}) does anything under this recipe; search others")
    return replace(space, distributions=kept)
