"""What an evaluation will measure, checked before any worker starts."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cluster.config import keys
from cluster.errors import RunError
from cluster.evaluation.config import OPERATIONAL, PAPER_RESOLUTIONS, EvaluationConfig
from cluster.report import console
from cluster.runs.folder import MODEL, RESULTS, RunFolder, choose_folder
from cluster.runs.models import is_stored, open_model, open_upscalers
from cluster.training.plan import check_kind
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
                f"{model.classes[0]!r} and others); give --data whose class folders have its names"
            )
        self.name, self.model, self.denoise = name, model, denoise or nn.Identity()
        self.register_buffer("columns", torch.tensor([own[wanted] for wanted in classes]))
        self.eval().requires_grad_(False)

    def forward(self, images: Any) -> Any:
        answers = self.model(self.denoise(images))
        return (
            [self._among_classes(found) for found in answers]
            if self.model.config.detector
            else answers[:, self.columns]
        )

    def _among_classes(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        kept, labels = (found["labels"][:, None] == self.columns).nonzero(as_tuple=True)
        return {key: values[kept] for key, values in found.items()} | {"labels": labels}

    def digest(self) -> str:
        config = self.model.config
        changed = set(config.model_dump(exclude_defaults=True))
        digest = hashlib.sha256(config.model_dump_json(include=changed | ALWAYS_DIGESTED).encode())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Plan:
    config: EvaluationConfig
    folder: RunFolder
    shards: ShardSet
    published: ShardSet | None  # where the corruptions are read from, if they are not made
    models: list[EvaluatedModel]
    source: EvaluatedModel | None  # of transferred attacks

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
        lower = PAPER_RESOLUTIONS if kind != "attack" and self.shards.kind == "images" else ()
        return self.config.resolutions or (*(r for r in lower if r < size), size)


def open_models(names: Sequence[str], config: EvaluationConfig) -> dict[str, Model]:
    """Short name -> model, with the front that `config` asks for."""
    models = dict(zip(short_names(names), map(open_model, names), strict=True))
    upscalers = open_upscalers(config.sr) if config.sr else {}
    for model in models.values():
        if isinstance(model, Classifier):
            if config.interpolation:
                model.interpolate(config.interpolation)
            if upscalers:
                model.super_resolve(upscalers)
    return models


def plan_evaluation(models: Mapping[str, Model], config: EvaluationConfig, shards: ShardSet) -> Plan:
    _check_kinds(models, config, shards)
    published = open_data(config.imagenet_c, console.note) if config.imagenet_c else None
    if shards.manifest.cropped:  # the data is ImageNet-C itself, which has no clean images
        published = shards
        present = tuple(name for name in CORRUPTIONS if any(s.startswith(f"{name}-") for s in shards.manifest.splits))
        config = config.model_copy(update={"corruptions": config.corruptions or present})
        if config.attacks:
            raise RunError("attacks need clean images; give those as --data, and ImageNet-C as --imagenet_c")
    else:
        shards.check_sizes(config.split)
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
    identity = {
        "command": "evaluate",
        "data": shards.identity,
        "imagenet_c": published and published.identity,
        "models": {evaluated.name: evaluated.digest() for evaluated in wrapped},
        "attack_source": source and source.digest(),
        **keys.flatten(config.model_dump(mode="json", exclude=OPERATIONAL)),
    }
    folder = choose_folder(config, "evaluations", wrapped[0].name, identity)
    folder.claim(identity, has_progress=folder.has(RESULTS))
    return Plan(config, folder, shards, published, wrapped, source)


def short_names(models: Sequence[str]) -> list[str]:
    """The last part of each model's path, or as many parts as tell them apart."""
    paths = [storage.absolute(model) if is_stored(model) else model for model in models]
    parts = [path.removesuffix(f"/{MODEL}").split("/") for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(own[-depth:]) for own in parts]
        if len(set(names)) == len(names):
            return names
    raise RunError("a model is named twice; give each once")


def _check_kinds(models: Mapping[str, Model], config: EvaluationConfig, shards: ShardSet) -> None:
    for name, model in models.items():
        check_kind(name, model.config, config.data, shards)
    for_images = [
        "corruptions",
        "attacks",
        "denoise",
        "interpolation",
        "sr",
        *["resolutions"] * (shards.kind == "voxels"),
    ]
    if shards.kind != "images" and (asked := [key for key in for_images if getattr(config, key)]):
        raise RunError(f"--{asked[0]} is for image classification, and {config.data} holds {shards.kind}; leave it out")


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
