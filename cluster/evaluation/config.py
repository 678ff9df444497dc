"""Every key of an evaluation. The docstrings are what `--help` shows."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from cluster.config.training import (
    MAX_RESOLUTIONS,
    BatchSize,
    Device,
    LoaderConfig,
    Precision,
    Resolution,
    Seed,
    Workers,
)
from data_shards.options import SourceOptions
from data_shards.sources.imagenet_c import CORRUPTIONS, MIXED, SEVERITIES
from pacfno.config import Interpolation, Section
from pacfno.errors import suggestion
from pacfno.wavelets.filters import filter_bank

ATTACKS = ("fgsm", "ifgsm", "iterll", "rfgsm", "cw", "pgd")
CORRUPTION_GROUPS = {
    "all": CORRUPTIONS,
    "noise": CORRUPTIONS[:3],
    "blur": CORRUPTIONS[3:7],
    "weather": CORRUPTIONS[7:11],
    "digital": CORRUPTIONS[11:15],
    MIXED: (MIXED,),
}


def _expanded(names: tuple[str, ...], groups: dict[str, tuple[str, ...]], kind: str, chains: bool) -> tuple[str, ...]:
    expanded = tuple(dict.fromkeys(one for name in names for one in groups.get(name, (name,))))
    for link in (link for name in expanded if name not in groups for link in (name.split("+") if chains else [name])):
        if link not in groups["all"]:
            known = [*groups["all"], *groups]
            raise ValueError(f"unknown {kind} {link!r}{suggestion(link, known)}; use {', '.join(known)}")
    return expanded


class EvaluationConfig(Section, SourceOptions):
    data: str = "demo"
    """A folder of images, a data set as downloaded, a shard set (folder or s3://), or demo."""
    out: str | None = None
    """Output folder, local or s3://; by default under PACFNO_STORAGE."""
    split: Literal["val", "test"] = "val"
    """The split to score. Data without splits is scored whole, less what a model was trained on."""
    resolutions: (
        Annotated[tuple[Resolution | Literal["native"], ...], Field(min_length=1, max_length=MAX_RESOLUTIONS)] | None
    ) = None
    """Numbers, or native (as predict takes files); by default 28, 32, 56, 64, 112, 128, the model's, and native."""
    corruptions: tuple[str, ...] = ()
    """ImageNet-C's names; the groups all, noise, blur, weather, digital; chains like fog+motion_blur; mixed."""
    protocol: Literal["camera", "paper"] | None = None
    """camera (the default) adds noise, JPEG and pixelation after the reduction; paper corrupts the 224-px crop."""
    severities: Annotated[tuple[Annotated[int, Field(ge=1, le=5)], ...], Field(min_length=1)] = SEVERITIES
    """Corruption severities, from 1 to 5."""
    imagenet_c: str | None = None
    """The published ImageNet-C folders, or their shards, to read the corruptions from."""
    attacks: tuple[str, ...] = ()
    """fgsm, ifgsm, iterll, rfgsm, cw, pgd, or all."""
    epsilon: Annotated[float, Field(gt=0, le=255)] = 4
    """L-infinity bound of the sign-gradient attacks, in levels of 255."""
    attack_steps: PositiveInt | None = None
    """Steps of the iterative attacks; by default 10, and 50 for cw."""
    attack_source: str | None = None
    """A model from which attacks are transferred; by default each model is attacked itself."""
    denoise: bool = False
    """Pass each image through wavelet denoising first."""
    denoise_threshold: NonNegativeFloat = 0.1
    """The soft threshold on the high bands."""
    denoise_wavelet: str = "haar"
    """The denoising wavelet."""
    interpolation: Interpolation | None = None
    """Upsampling mode for models with the resize front, such as a backbone's name."""
    sr: tuple[str, ...] = ()
    """Put super-resolution before that front: a checkpoint that spandrel loads for each scale."""
    seed: Seed = 0
    """Random seed for corruptions and attacks."""
    precision: Precision = "fp32"
    """Mixed precision. Attacks are always made in fp32."""
    workers: Workers = None
    """Ray workers; by default every GPU, and no Ray at all on one machine with at most one."""
    device: Device = "auto"
    """auto uses GPUs if the machine or cluster has any, or can launch some."""
    batch_size: BatchSize | None = None
    """Batch size of each worker; by default 128 on a GPU, 8 on a CPU, and 2 for a detector."""
    trust_code: bool = False
    """Let a model file import the backbone or front of your own that it names."""
    loader: LoaderConfig = LoaderConfig()

    @field_validator("corruptions")
    @classmethod
    def _known_corruptions(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return _expanded(names, CORRUPTION_GROUPS, "corruption", chains=True)

    @field_validator("attacks")
    @classmethod
    def _known_attacks(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return _expanded(names, {"all": ATTACKS}, "attack", chains=False)

    @field_validator("resolutions", "severities")
    @classmethod
    def _each_once(cls, values: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        return values and tuple(sorted(set(values), key=lambda value: (isinstance(value, str), value)))

    @field_validator("denoise_wavelet")
    @classmethod
    def _known_wavelet(cls, name: str) -> str:
        filter_bank(name)
        return name


# These may change when an evaluation is carried on, or added to, in the same folder.
OPERATIONAL = {
    "data",
    "out",
    "imagenet_c",
    "corruptions",
    "attacks",
    "attack_source",
    "interpolation",  # these two are part of the models, which are compared by their content
    "sr",
    "workers",
    "trust_code",
    "device",
    "batch_size",
    "loader",
    *SourceOptions.model_fields,
}
