"""A run's teacher: the model that `teacher` names, or else the starting weights."""

from dataclasses import replace

from cluster.config.training import Config
from cluster.errors import RunError
from cluster.runs.models import open_model
from pacfno.model import Model
from pacfno.pretrained import Start, Weights


def named_teacher(config: Config) -> Weights | None:
    if not config.teacher:
        return None
    model = open_model(config.teacher, config.trust_code)
    if model.config.kind != "images":
        raise RunError(f"the teacher {config.teacher} is a model for {model.config.kind}; give an image classifier")
    return Weights(dict(model.state_dict()), model.classes, model.config)


def choose_teacher(config: Config, start: Start, weights: Weights | None) -> Weights | None:
    """None if there is nothing that it could teach."""
    if named := named_teacher(config):
        _check(config, start.model, named)
        return named
    if weights is None or not ((config.distill and not start.new_head) or config.distill_features):
        return None
    # Published weights serve at the model's size, which the data may have chosen.
    size = weights.config.size or start.model.size
    teacher = replace(weights, config=weights.config.model_copy(update={"size": size}))
    if weights.classes:
        return teacher
    tensors = {key: tensor for key, tensor in weights.tensors.items() if not key.startswith(f"{start.model.head}.")}
    return replace(teacher, tensors=tensors, classes=("",))  # a head of unknown classes is of no use


def matches_features(model: Model, teacher: Weights) -> bool:
    return (teacher.config.backbone, teacher.config.size) == (model.config.backbone, model.size)


def _check(config: Config, model: Model, teacher: Weights) -> None:
    unknown = sorted(set(model.classes) - set(teacher.classes or ()))
    if config.distill_features and matches_features(model, teacher):
        return
    if not config.distill:
        raise RunError(f"the teacher {config.teacher} does nothing while distill is 0; give --distill 1")
    if unknown:
        raise RunError(
            f"the teacher {config.teacher} does not know {len(unknown):,} of the data's classes, such as "
            f"{unknown[0]}; train it on them first, or leave it out"
        )
