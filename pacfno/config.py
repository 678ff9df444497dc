"""What a model is made of. Imports no torch, so that options are checked quickly."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from pacfno.fronts import FRONTS, unused_options
from pacfno.parts import is_part
from pacfno.wavelets.filters import filter_bank

Band = Literal["all", "low", "high"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "area"]
Mode = Literal["low", "average", "concat", "blur"]
Kind = Literal["images", "voxels", "boxes"]
Name = Annotated[str, Field(max_length=200)]


def _names_a_part(name: str) -> str:
    if not is_part(name):
        raise ValueError(f"name your own code as module:name, such as my_parts:focal, not as {name!r}")
    return name


Part = Annotated[Name, AfterValidator(_names_a_part)]
if TYPE_CHECKING:
    FrontName = str
else:
    FrontName = Literal[*FRONTS] | Part

VOXEL_BACKBONES = ("vgg9_3d", "resnet16_3d")
MAX_SIZE = 2048
MAX_BLOCKS = 64  # of stages, and of branches


class Section(BaseModel):
    """A group of configuration keys: immutable, and strict about their names."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class ModelConfig(Section):
    backbone: Name = "resnet18.tv_in1k"
    """A timm name, torchvision/NAME, hf-hub:OWNER/NAME or your own module:name; for voxels, vgg9_3d or resnet16_3d."""
    pretrained: Annotated[bool | str, Field(union_mode="left_to_right")] = True
    """Initial weights: true (the published ones), false, a weights file, hf-hub:OWNER/NAME or an earlier run."""
    size: Annotated[int, Field(ge=8, le=MAX_SIZE)] | None = None
    """Input size of the backbone, by default as published; for a detector the short side, by default 800."""
    front: FrontName = Field(
        default="pacfno", description=f"The module before the backbone: {', '.join(FRONTS)}, or your own module:name."
    )
    stages: Annotated[int, Field(gt=0, le=MAX_BLOCKS)] = 1
    """PAC-FNO blocks in each branch (the paper's n)."""
    branches: Annotated[int, Field(gt=0, le=MAX_BLOCKS)] = 2
    """Parallel PAC-FNO branches (the paper's m)."""
    band: Band = "all"
    """Frequency band of PAC-FNO's spectral weights: all, low or high."""
    random_start: bool = False
    """Initialise a Fourier front randomly, as the authors do, instead of as bicubic upsampling."""
    interpolation: Interpolation = "bicubic"
    """Upsampling mode of the resize and sr fronts: nearest, bilinear, bicubic or area."""
    sr: tuple[str, ...] = ()
    """Super-resolution checkpoints for the sr front, one for each scale, in a format that spandrel loads."""
    wavelet: Name | None = None
    """Wavelet that makes the backbone a WaveCNet: haar, ch2.2, db2, ..., or null for none."""
    mode: Mode = "low"
    """Downsampling: the wavelet's low band, the average or concat of its bands, or blur (BlurPool, no wavelet)."""
    detector: Literal["faster_rcnn", "retinanet"] | None = None
    """Detection head: faster_rcnn or retinanet."""
    task: str | None = None
    """The task that trains and scores the model; by default the usual one for its kind of data."""

    @property
    def kind(self) -> Kind:
        """The kind of data that the model learns from."""
        return "boxes" if self.detector else "voxels" if self.backbone in VOXEL_BACKBONES else "images"

    @property
    def parts(self) -> list[str]:
        """The user's own code that the model is built from."""
        return [name for name in (self.backbone, self.front) if is_part(name)]

    @property
    def backbone_size(self) -> int | None:
        """The input size that the backbone is built for. A detector's takes any."""
        return None if self.detector else self.size

    @property
    def down_sampling(self) -> tuple[str | None, Mode] | None:
        """The arguments of `to_wavecnet`, or None if the backbone stays as published."""
        return (self.wavelet, self.mode) if self.wavelet or self.mode == "blur" else None

    @property
    def ignored_keys(self) -> list[str]:
        """Options that are set, and that the front does not read. No error, since a recipe may have set them."""
        fields = type(self).model_fields
        return [f"model.{key}" for key in unused_options(self.front) if getattr(self, key) != fields[key].default]

    @field_validator("wavelet")
    @classmethod
    def _known_wavelet(cls, name: str | None) -> str | None:
        if name is None or name.lower() == "none":
            return None
        filter_bank(name)
        return name

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.kind != "images" and self.front != "resize":
            raise ValueError(
                f"the {self.front} front makes square 2D images, so it cannot come before "
                f"{self.detector or self.backbone}; set model.front to resize"
            )
        if self.detector and self.backbone in VOXEL_BACKBONES:
            raise ValueError(f"a detector needs a 2D ResNet, not {self.backbone}; change model.backbone")
        if (self.front == "sr") != bool(self.sr):
            raise ValueError("model.front sr and the checkpoints in model.sr go together; give both")
        if self.mode == "blur" and self.wavelet:
            raise ValueError("the blur mode uses no wavelet; set model.wavelet to null")
        if self.mode in ("average", "concat") and not self.wavelet:
            raise ValueError(f"the {self.mode} mode needs a wavelet; set model.wavelet")
        return self
