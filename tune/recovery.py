"""Converting a trained backbone to a WaveCNet costs accuracy. A sweep recovers it once for all trials that share it.

Recovery matches the original's feature maps and sees no label, so it gives those trials no start on the task.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cluster.config import keys
from cluster.config.training import Config
from cluster.distributed.job import Job
from cluster.errors import Stopped
from cluster.events import ignore
from cluster.runs.folder import MODEL, RunFolder
from cluster.runs.identity import claim
from cluster.runs.models import open_model
from cluster.training.plan import TrainingPlan, plan_training
from cluster.training.run import is_finished, training_job
from pacfno import saving
from pacfno.config import ModelConfig
from pacfno.pretrained import Weights, original_model
from tune.design import Design
from tune.space import WEIGHT_KEYS

BACKBONES, START = "backbones", "start.safetensors"
SHARE, MOST_STEPS = 0.25, 2000  # of the recipe's steps
BACKBONE_LR = 3e-4
# The recipe gives the data, the batch and the camera. Its schedule may be for labels, or a frozen backbone.
KEPT = (
    "data", "unlabelled", "seed", "batch_size", "holdout", "fit_size", "precision", "compile", "retries",
    "log_every", "trust_code", "optimizer.accumulate", "augment.smallest_crop", "degrade", "loader", "checkpoint",
)  # fmt: skip


def applies(config: ModelConfig, weights: Weights) -> bool:
    """Whether `config` converts an image classifier, in a way that keeps its feature maps' shapes."""
    converts = config.down_sampling not in (None, weights.config.down_sampling)
    return converts and config.kind == "images" and "concat" not in (config.mode, weights.config.mode)


def recovered(
    design: Design,
    values: dict[str, Any],
    sweep: RunFolder,
    launch: Callable[[Job], None],
    stop: Callable[[], bool],
    scratch: str,
) -> str:
    """The name, in the sweep's folder, of the starting weights for a trial with `values`. Makes them if need be."""
    plan = _plan(design, values)
    name = f"{BACKBONES}/{values['model.wavelet'] or values['model.mode']}-{plan.identity.digest()}"
    plan = replace(plan, folder=sweep.subfolder(name))
    with _locked(Path(scratch, f"{plan.identity.digest()}.lock"), stop):
        if not plan.folder.has(START):
            claim(plan.folder, plan.identity)
            if not is_finished(plan, ignore):
                launch(training_job(plan))
            plan.folder.write(START, _starting_file(plan))
            plan.folder.remove(MODEL, *plan.folder.checkpoints().values())
    return f"{name}/{START}"


def _plan(design: Design, values: dict[str, Any]) -> TrainingPlan:
    recipe, weights = keys.values_of(design.config), design.weights_for(values)
    own = {key: value for key, value in recipe.items() if key in KEPT or key.partition(".")[0] in KEPT}
    own |= {key: values[key] for key in (*WEIGHT_KEYS, "model.wavelet", "model.mode")}
    steps = max(1, min(round(SHARE * design.plan.steps), MOST_STEPS))
    own |= {"model.front": "resize", "model.task": "recovery", "distill_features": 1, "resolutions": []}
    own |= {"stage2.epochs": 1e-9, "stage2.min_steps": steps, "stage2.backbone_lr": BACKBONE_LR}
    own |= {"out": design.plan.folder.location}  # not used, but it saves a search
    plan = plan_training(keys.build(Config, own), design.plan.shards, weights, lambda note: None)
    return replace(design.scored_alike(plan), resolutions=(), validate_at=frozenset([plan.steps]))


def _starting_file(plan: TrainingPlan) -> bytes:
    """The original with the recovered layers. It keeps its own head and front, as it would have without them."""
    weights, trained = plan.weights, open_model(plan.folder.location)
    assert weights is not None
    head, changed = f"{trained.head}.", ("wavelet", "mode", "size")
    tensors = {key: own for key, own in weights.tensors.items() if weights.classes or not key.startswith(head)}
    layers = trained.backbone.state_dict(prefix="backbone.")
    tensors |= {key: own for key, own in layers.items() if not key.startswith(head)}
    config = weights.config.model_copy(update={key: getattr(trained.config, key) for key in changed})
    model = original_model(Weights(tensors, weights.classes or ("",), config))
    model.trained_on = plan.inherited
    return saving.to_bytes(model)


@contextmanager
def _locked(file: Path, stop: Callable[[], bool]) -> Iterator[None]:
    lock = FileLock(file)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            if stop():
                raise Stopped from None
    try:
        yield
    finally:
        lock.release()
