"""What an evaluation will measure, checked before any worker starts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cluster import display, keys
from cluster.errors import RunError
from cluster.evaluation.config import OPERATIONAL, PAPER_RESOLUTIONS, EvaluationConfig
from cluster.run_folder import MODEL, RESULTS, RunFolder, choose_folder
from cluster.stored_models import is_stored, open_model
from data_shards import corruptions, storage
from data_shards.manifest import ShardSet
from data_shards.prepare import open_data
from data_shards.sources.imagenet_c import CORRUPTIONS, split_name
from pacfno.model import Classifier
from pacfno.wavelets.denoise import WaveletDenoise


class Contestant(nn.Module):
    """A model made to choose among the data's classes, in the data's order."""

    columns: Tensor

    def __init__(self, name: str, model: Classifier, classes: Sequence[str], denoise: nn.Module | None) -> None:
        super().__init__()
        own = {name: column for column, name in enumerate(model.classes)}
        if lacking := [wanted for wanted in classes if wanted not in own]:
            raise RunError(
                f"{name} lacks {len(lacking)} of the data's {len(classes)} classes, such as {lacking[0]!r} (it knows "
                f"{model.classes[0]!r} and others); name the class folders as it does, or train it on this data"
            )
        self.name, self.model, self.denoise = name, model, denoise or nn.Identity()
        self.register_buffer("columns", torch.tensor([own[wanted] for wanted in classes]))
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.denoise(images))[:, self.columns]

    def digest(self) -> str:
        digest = hashlib.sha256(self.model.config.model_dump_json().encode())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Plan:
    config: EvaluationConfig
    folder: RunFolder
    shards: ShardSet
    published: ShardSet | None  # where the corruptions are read from, if they are not made
    contestants: list[Contestant]
    source: Contestant | None  # of transferred attacks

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

    def resolutions(self, contestant: Contestant, kind: str) -> tuple[int, ...]:
        size = contestant.model.size
        return self.config.resolutions or (
            *(r for r in PAPER_RESOLUTIONS if r < size and kind != "attack"),
            size,
        )


def plan_evaluation(models: Sequence[str], config: EvaluationConfig, shards: ShardSet) -> Plan:
    published = open_data(config.imagenet_c, display.note) if config.imagenet_c else None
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
    contestants = [
        Contestant(name, open_model(model), shards.classes, denoise)
        for model, name in zip(models, short_names(models), strict=True)
    ]
    source = None
    if config.attack_source:
        source = Contestant(
            short_names([config.attack_source])[0], open_model(config.attack_source), shards.classes, None
        )
    identity = {
        "command": "evaluate",
        "data": shards.identity,
        "imagenet_c": published and published.identity,
        "models": {contestant.name: contestant.digest() for contestant in contestants},
        "attack_source": source and source.digest(),
        **keys.flatten(config.model_dump(mode="json", exclude=OPERATIONAL)),
    }
    folder = choose_folder(config.out, "evaluations", contestants[0].name, identity)
    folder.claim(identity, has_progress=folder.has(RESULTS))
    return Plan(config, folder, shards, published, contestants, source)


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
