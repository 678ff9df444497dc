"""What an evaluation will measure, checked before any worker starts."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cluster.config import keys
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.evaluation import samples
from cluster.evaluation.config import OPERATIONAL, EvaluationConfig
from cluster.runs.folder import MODEL, RunFolder
from cluster.runs.identity import Identity, choose_folder, content_digest
from cluster.runs.models import is_stored, open_model, open_upscalers
from cluster.runs.results import describe_data
from cluster.tasks import find_task
from data_shards import corruptions, storage
from data_shards.manifest import ShardSet
from data_shards.prepare import open_data
from data_shards.sources.imagenet_c import CORRUPTIONS, split_name
from pacfno.model import Classifier, Model
from pacfno.wavelets.denoise import WaveletDenoise

# Other keys count only where they differ from their defaults, so that a new key changes no stored digest.
ALWAYS_DIGESTED = {"backbone", "pretrained", "size", "front", "stages", "branches", "wavelet"}


class EvaluatedModel(nn.Module):
    """A model made to choose among the data's classes, in the data's order."""

    columns: Tensor

    def __init__(self, name: str, model: Model, classes: Sequence[str], denoise: nn.Module | None) -> None:
        super().__init__()
        own = {name: column for column, name in enumerate(model.classes)}
        if lacking := [wanted for wanted in classes if wanted not in own]:
            raise RunError(
                f"{name} lacks {len(lacking)} of the data's {len(classes)} classes, such as {lacking[0]!r} (it knows "
                f"{model.classes[0]!r} and others); give --data whose classes have its names, or name "
                "numbered ones with --classes FILE or --classes imagenet"
            )
        self.name, self.model, self.denoise = name, model, denoise or nn.Identity()
        self.task = find_task(model.config)
        self.register_buffer("columns", torch.tensor([own[wanted] for wanted in classes]))
        self.eval().requires_grad_(False)

    def forward(self, images: Any) -> Any:
        return self.task.select_classes(self.model(self.denoise(images)), self.columns)

    def digest(self) -> str:
        config = self.model.config
        described = config.model_dump_json(include=ALWAYS_DIGESTED | set(config.model_dump(exclude_defaults=True)))
        return content_digest(described, self.model.state_dict().values())


@dataclass(frozen=True)
class EvaluationPlan:
    config: EvaluationConfig
    identity: Identity
    folder: RunFolder
    shards: ShardSet
    published: ShardSet | None  # where the corruptions are read from, if they are not made
    models: list[EvaluatedModel]
    source: EvaluatedModel | None  # of transferred attacks
    data: dict[str, Any]  # as the results describe it

    @property
    def has_clean(self) -> bool:
        return self.shards is not self.published

    @property
    def passes(self) -> list[tuple[str, str]]:
        """(kind, name) of each pass over the images. Rows are saved as each one ends."""
        clean = [("clean", "clean")] * self.has_clean
        return (
            clean
            + [("corruption", name) for name in self.config.corruptions]
            + [("attack", name) for name in self.config.attacks]
        )

    def resolutions(self, evaluated: EvaluatedModel, kind: str) -> tuple[int, ...]:
        size = evaluated.model.size
        lower = evaluated.task.eval_resolutions if kind != "attack" else ()
        return self.config.resolutions or (*(r for r in lower if r < size), size)


def open_models(named: Mapping[str, Model | str], config: EvaluationConfig) -> dict[str, Model]:
    """With the front that `config` asks for. A caller's own model is copied, and so left as it was."""
    models = {name: open_model(own) if isinstance(own, str) else deepcopy(own) for name, own in named.items()}
    upscalers = open_upscalers(config.sr) if config.sr else {}
    for model in models.values():
        if isinstance(model, Classifier):
            if config.interpolation:
                model.interpolate(config.interpolation)
            if upscalers:
                model.super_resolve(upscalers)
    return {name: model.to("cpu", torch.float32) for name, model in models.items()}


def check_options(models: Mapping[str, Model], config: EvaluationConfig, kind: str) -> None:
    """The checks that need only the kind of the data."""
    for name, model in models.items():
        task = find_task(model.config)
        task.check(name, config.data, kind, keys.values_of(config))
        task.scorer(Context())  # which may need an extra
        if config.resolutions and not task.multi_resolution:
            raise RunError(f"{config.data} holds {task.samples}, which have one resolution; leave out --resolutions")


def plan_evaluation(
    models: Mapping[str, Model],
    config: EvaluationConfig,
    shards: ShardSet,
    note: Callable[[str], None],
    paths: Mapping[str, str] = {},
) -> EvaluationPlan:
    """Writes nothing. `paths` are where the models were read from."""
    published = open_data(config.imagenet_c, note) if config.imagenet_c else None
    if shards.manifest.cropped:  # the data is ImageNet-C itself, which has no clean images
        published = shards
        present = tuple(name for name in CORRUPTIONS if any(s.startswith(f"{name}-") for s in shards.manifest.splits))
        config = config.model_copy(update={"corruptions": config.corruptions or present})
        if config.attacks:
            raise RunError("attacks need clean images; give those as --data, and ImageNet-C as --imagenet_c")
    if published:
        _check_published(published, shards, config)
    elif config.corruptions:
        corruptions.library()
    denoise = WaveletDenoise(config.denoise_wavelet, config.denoise_threshold) if config.denoise else None
    wrapped = [EvaluatedModel(name, model, shards.classes, denoise) for name, model in models.items()]
    source = None
    if config.attack_source:
        source = EvaluatedModel(
            short_names([config.attack_source])[0], open_model(config.attack_source), shards.classes, None
        )
    shards, scored, left_out = samples.choose(shards, models, paths, config, note)
    described = describe_data(shards, config.data, scored) | {"trained_images": left_out}
    values = {
        "command": "evaluate",
        "data": shards.identity,
        "imagenet_c": published and published.identity,
        "models": {evaluated.name: evaluated.digest() for evaluated in wrapped},
        "attack_source": source and source.digest(),
        **keys.flatten(config.model_dump(mode="json", exclude=OPERATIONAL)),
    }
    identity = Identity(values, keys.values_of(EvaluationConfig()))
    folder = choose_folder(config.out, "evaluations", wrapped[0].name, identity)
    return EvaluationPlan(config, identity, folder, shards, published, wrapped, source, described)


def short_names(models: Sequence[str]) -> list[str]:
    """The last part of each model's path, or as many parts as tell them apart."""
    paths = [storage.absolute(model) if is_stored(model) else model for model in models]
    parts = [path.removesuffix(f"/{MODEL}").split("/") for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(own[-depth:]) for own in parts]
        if len(set(names)) == len(names):
            return names
    raise RunError("a model is named twice; give each once")


def _check_published(published: ShardSet, shards: ShardSet, config: EvaluationConfig) -> None:
    if not published.manifest.cropped:
        raise RunError(f"{config.imagenet_c} is not ImageNet-C; it should hold folders like fog/1/n01440764")
    if not config.corruptions:
        raise RunError("--imagenet_c needs --corruptions to say which to read, such as all")
    if unknown := set(published.classes) - set(shards.classes):
        raise RunError(
            f"ImageNet-C has the class {min(unknown)}, which {config.data} lacks; give ImageNet's "
            "validation set as --data"
        )
    for name in config.corruptions:
        for severity in config.severities:
            if split_name(name, severity) not in published.manifest.splits:
                raise RunError(
                    f"the ImageNet-C folders have no {name}/{severity}; download it, or leave it out of --corruptions"
                )
            published.check_sizes(split_name(name, severity))
