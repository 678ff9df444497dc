"""The rule from an image of any size to a classifier's input. A model file stores it."""

from typing import Annotated, Literal

from pydantic import Field

from pacfno.config import Section


class Preprocessing(Section):
    """The short side goes to int(size / crop_fraction), with antialiasing, and the centre size×size is kept.

    The defaults are the rule of models in formats 1 and 2.
    """

    crop_fraction: Annotated[float, Field(gt=0.5, le=1)] = 0.875
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    small: Literal["whole", "crop", "enlarge"] = "whole"
    """What becomes of a small image.

    whole: one that would be enlarged is only cut to its central square, of at most `size`.
    crop: one below `size` is only cut to the central `crop_fraction` of that square, so it is framed as a large one is.
    enlarge: it is treated as any other.
    """
    squash: bool = False
    """Both sides go to that length, as some of timm's backbones have it."""

    @property
    def kept(self) -> float:
        """The fraction of its short side that is kept of an image that is not resized."""
        return self.crop_fraction if self.small == "crop" else 1.0

    def resized_from(self, size: int) -> int:
        """The least short side of an image that is resized."""
        return {"whole": int(size / self.crop_fraction) + 1, "crop": size, "enlarge": 0}[self.small]


def after_training(smallest_crop: float) -> Preprocessing:
    """For a model whose training crops covered down to `smallest_crop` of the area."""
    return Preprocessing(small="crop" if smallest_crop <= Preprocessing().crop_fraction ** 2 else "whole")
