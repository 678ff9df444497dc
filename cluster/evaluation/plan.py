"""What an evaluation will measure, checked before any worker starts."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from cluster.config import keys
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.evaluation import samples
from cluster.evaluation.config import OPERATIONAL, EvaluationConfig
from cluster.runs.folder import MODEL, RESULTS, RunFolder
from cluster.runs.identity import Identity, choose_folder, content_digest, stored_identity
from cluster.runs.models import absolute, open_model, open_upscalers, split_hints
from cluster.runs.predictions import Spool
from cluster.runs.results import NATIVE, describe_data, read_results
from cluster.tasks import find_task
from data_shards import corruptions
from data_shards.manifest import ShardSet
from data_shards.native import Resolution
from data_shards.prepare import open_data
from data_shards.sources.imagenet_c import CORRUPTIONS, MIXED, split_name
from pacfno.model import Classifier, Model, map_by_shape
from pacfno.wavelets.denoise import WaveletDenoise

# Other keys count only where they differ from their defaults, so that a new key changes no stored digest.
ALWAYS_DIGESTED = {"backbone", "pretrained", "size", "front", "stages", "branches", "wavelet"}


class EvaluatedModel(nn.Module):
    """A model made to choose among the data's classes, in the data's order."""

    columns: Tensor
    denoise: Any

    def __init__(self, name: str, model: Model, classes: Sequence[str], denoise: nn.Module | None) -> None:
        super().__init__()
        own = {name: column for column, name in enumerate(model.classes)}
        if lacking := [wanted for wanted in classes if wanted not in own]:
            raise RunError(
                f"{name} lacks {len(lacking)} of the data's {len(classes)} classes, such as {lacking[0]!r} (it knows "
                f"{model.classes[0]!r} and others); give --data whose classes have its names, or name "
                "numbered ones with --classes FILE or --classes imagenet"
            )
        self.name, self.model, self.denoise = name, model, denoise
        self.task = find_task(model.config)
        self.register_buffer("columns", torch.tensor([own[wanted] for wanted in classes]))
        self.eval().requires_grad_(False)

    def forward(self, images: Any) -> Any:
        if self.denoise:
            images = (
                map_by_shape(lambda alike, _: self.denoise(alike), images)
                if isinstance(images, list)
                else self.denoise(images)
            )
        return self.task.select_classes(self.model(images), self.columns)

    def view(self, resolution: int | str) -> Resolution:
        """What a loader must be asked for."""
        return resolution if isinstance(resolution, int) else self.task.native(self.model)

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
    protocol: corruptions.Protocol
    has_native: bool  # unless the resolutions are given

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

    def resolutions(self, evaluated: EvaluatedModel, kind: str) -> tuple[int | str, ...]:
        size, task = evaluated.model.size, evaluated.task
        if self.config.resolutions or kind == "attack":
            return self.config.resolutions or (size,)
        # The paper's corruptions are made at one size, which is no image's own.
        native = self.has_native and task.varies_in_size and (kind == "clean" or self.protocol == "camera")
        return (*(r for r in task.eval_resolutions if r < size), size, *[NATIVE] * native)


def open_models(named: Mapping[str, Model | str], config: EvaluationConfig) -> dict[str, Model]:
    """With the front that `config` asks for. A caller's own model is copied, and so left as it was."""
    models = {
        name: open_model(own, config.trust_code) if isinstance(own, str) else deepcopy(own)
        for name, own in named.items()
    }
    upscalers = open_upscalers(config.sr) if config.sr else {}
    for model in models.values():
        if isinstance(model, Classifier):
            if config.interpolation:
                model.interpolate(config.interpolation)
            if upscalers:
                model.super_resolve(upscalers)
            if (config.interpolation or upscalers) and model.preprocessing.small == "enlarge":  # the front is to do it
                model.preprocessing = model.preprocessing.model_copy(update={"small": "crop"})
    return {name: model.to("cpu", torch.float32) for name, model in models.items()}


def check_options(models: Mapping[str, Model], config: EvaluationConfig, kind: str) -> None:
    """The checks that need only the kind of the data."""
    for name, model in models.items():
        task = find_task(model.config)
        task.check(name, config.data, kind, keys.values_of(config))
        task.scorer(Context(), Spool())  # which may need an extra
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
    for name, model in models.items():
        _name_classes(name, model, shards.classes, note)
    wrapped = [EvaluatedModel(name, model, shards.classes, denoise) for name, model in models.items()]
    source = None
    if config.attack_source:
        name, model = short_names([config.attack_source])[0], open_model(config.attack_source, config.trust_code)
        _name_classes(name, model, shards.classes, note)
        source = EvaluatedModel(name, model, shards.classes, None)
    shards, scored, left_out = samples.choose(shards, models, paths, config, note)
    stored_as = next(iter(shards.manifest.splits)) if shards.manifest.cropped else config.split
    described = describe_data(shards, config.data, scored, stored_as) | {"trained_images": left_out}
    values = {
        "command": "evaluate",
        "data": shards.identity,
        "imagenet_c": published and published.identity,
        "models": {evaluated.name: evaluated.digest() for evaluated in wrapped},
        "attack_source": source and source.digest(),
        **keys.flatten(config.model_dump(mode="json", exclude=OPERATIONAL)),
        "protocol": config.protocol if config.protocol and not published else "camera",  # or imagenet_c decides
    }
    identity = Identity(values, keys.values_of(EvaluationConfig(protocol="camera")))
    folder = choose_folder(config.out, "evaluations", wrapped[0].name, identity)
    earlier = _earlier_results(folder, identity)
    protocol = _protocol(config, bool(published), earlier.get("protocol"), folder, note)
    # An evaluation that began without native rows ends without them, so that its tables have no holes.
    has_native = not earlier or any(row["resolution"] == NATIVE for row in earlier.get("rows", ()))
    return EvaluationPlan(config, identity, folder, shards, published, wrapped, source, described, protocol, has_native)


def _name_classes(name: str, model: Model, classes: Sequence[str], note: Callable[[str], None]) -> None:
    """For a weights file that has no names."""
    if model.has_class_names or set(classes) <= set(model.classes):
        return
    if len(classes) != len(model.classes):
        raise RunError(
            f"{name} has {len(model.classes)} outputs without names, and the data has {len(classes)} classes; "
            f"list its classes in a file, and give {name},classes=FILE"
        )
    model.classes = tuple(sorted(classes))
    note(f"{name} names no classes, so its outputs are taken for the data's, sorted as ImageFolder sorts them.")


def _earlier_results(folder: RunFolder, identity: Identity) -> dict[str, Any]:
    """Those of this evaluation, under whichever protocol."""
    stored = folder.has(RESULTS) and stored_identity(folder)
    is_ours = stored and not replace(identity, ignored=frozenset({"protocol"})).changes(stored)
    return read_results(folder) if is_ours else {}


def _protocol(
    config: EvaluationConfig, published: bool, earlier: str | None, folder: RunFolder, note: Callable[[str], None]
) -> corruptions.Protocol:
    """`earlier` is that of the corruption rows that the folder has."""
    if earlier != "paper_no_jpeg":
        return "paper" if published else config.protocol or "camera"
    made = f"{folder.location} holds corruptions of release 0.2.1 or before, under the paper's protocol without JPEG"
    if config.protocol:
        raise RunError(f"{made}; for --protocol {config.protocol}, choose another --out")
    note(f"{made}, and any more are made alike. For the camera protocol and native rows, choose another --out.")
    return "paper_no_jpeg"


def short_names(models: Sequence[str]) -> list[str]:
    """The last part of each model's path, or as many parts as tell them apart."""
    paths = [split_hints(absolute(model))[0] for model in models]
    parts = [path.removesuffix(f"/{MODEL}").split("/") for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(own[-depth:]) for own in parts]
        if len(set(names)) == len(names):
            return names
    raise RunError("a model is named twice; give each once")


def _check_published(published: ShardSet, shards: ShardSet, config: EvaluationConfig) -> None:
    if not published.manifest.cropped:
        raise RunError(f"{config.imagenet_c} is not ImageNet-C; it should hold folders like fog/1/n01440764")
    if config.protocol == "camera" or MIXED in config.corruptions:
        raise RunError("ImageNet-C's files have the paper's protocol, and no mixed; leave out --protocol and mixed")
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
