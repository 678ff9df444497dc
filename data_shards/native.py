"""The native view of an image: a model's input when the file is taken as it is, at its own resolution."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from data_shards.images import Picture
from data_shards.views import CROP_FRACTION, centre_crop, centre_view, reduced_pixels, resize


@dataclass(frozen=True)
class NativeView:
    """Applies a model's preprocessing, whose fields `pacfno.preprocessing` describes.

    It may stand among an evaluation loader's resolutions. Its views differ in size, so they come as a list.
    """

    size: int
    crop_fraction: float = CROP_FRACTION
    interpolation: str = "bilinear"
    small: str = "whole"
    squash: bool = False

    def __call__(self, picture: Picture, whole: Tensor | None = None) -> Tensor:
        """uint8 (3, side, side). `whole` is the picture at full size, if that has been decoded already."""
        return self.of(reduced_pixels(picture, self.size, whole))

    def of(self, image: Tensor) -> Tensor:
        shortest, resized = min(image.shape[1:]), int(self.size / self.crop_fraction)
        if self.small == "whole" and shortest <= resized:
            return centre_crop(image, min(shortest, self.size))
        if self.small == "crop" and shortest < self.size:
            return centre_crop(image, round(shortest * self.crop_fraction))
        if self.squash:
            return centre_crop(resize(image, resized, resized, self.interpolation), self.size)
        return centre_view(image, self.size, self.crop_fraction, self.interpolation)

    def unenlarged(self, picture: Picture, whole: Tensor) -> Tensor:
        """The same part of the picture, in no more pixels than it has there."""
        view, side = self(picture, whole), round(min(picture.height, picture.width) * self.crop_fraction)
        if self.small == "whole" or side >= view.shape[-1]:
            return view
        return resize(view, side, side) if self.squash else centre_crop(whole, side)

    def enlarged(self, picture: Picture, view: Tensor) -> Tensor:
        """An `unenlarged` view, at the size that the model is given."""
        if self.small == "enlarge" or min(picture.height, picture.width) >= self.size:
            return resize(view, self.size, self.size, self.interpolation)
        return view


Resolution = int | NativeView


def native_of(key: Any) -> NativeView | None:
    """The rule in a view's key, which is a resolution, or a tuple that ends in one."""
    last = key[-1] if isinstance(key, tuple) else key
    return last if isinstance(last, NativeView) else None
