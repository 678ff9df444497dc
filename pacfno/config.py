"""What a model is made of. Imports no torch, so that options are checked quickly."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from pacfno.wavelets.filters import filter_bank


class Section(BaseModel):
    """A group of configuration keys: immutable, and strict about their names."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class ModelConfig(Section):
    backbone: str = "resnet18.tv_in1k"
    """A timm name, or torchvision/NAME."""
    pretrained: Annotated[bool | str, Field(union_mode="left_to_right")] = True
    """true (the published weights), false, a weights file or an earlier run."""
    size: Annotated[int, Field(ge=8)] | None = None
    """The side of the backbone's input; by default the one that it was published with."""
    front: Literal["pacfno", "resize"] = "pacfno"
    """What comes before the backbone: pacfno or resize."""
    stages: PositiveInt = 1
    """PAC-FNO blocks in each branch (the paper's n)."""
    branches: PositiveInt = 2
    """Parallel PAC-FNO branches (the paper's m)."""
    wavelet: str | None = None
    """Makes the backbone a WaveCNet: haar, ch2.2, db2, ..., or null for none."""

    @field_validator("wavelet")
    @classmethod
    def _known_wavelet(cls, name: str | None) -> str | None:
        if name is None or name.lower() == "none":
            return None
        filter_bank(name)
        return name
