"""What `predict` is given: files, folders, PIL images or arrays."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from cluster.errors import RunError
from cluster.tasks.base import Task
from data_shards import storage
from data_shards.errors import DataError
from data_shards.sources.source import images_under


class Source(NamedTuple):
    name: str | int  # a path, or the position of an image that is in memory
    image: Any = None

    def content(self) -> bytes:
        """An image in memory becomes an uncompressed file, so that it is read by the rules for files."""
        if isinstance(self.name, str):
            return storage.read(self.name)
        image = self.image if isinstance(self.image, Image.Image) else _from_array(self.image)
        image, file = ImageOps.exif_transpose(image), io.BytesIO()
        (image.convert("RGBA") if image.has_transparency_data else image).save(file, "TIFF", compression="raw")
        return file.getvalue()


def list_sources(given: Any, task: type[Task]) -> Iterator[Source]:
    """`given` is one input, or any number. An array of four axes is a batch."""
    single = isinstance(given, (str, os.PathLike, Image.Image)) or getattr(given, "ndim", 4) < 4
    for position, item in enumerate([given] if single else given):
        if not isinstance(item, (str, os.PathLike)):
            if not isinstance(item, (Image.Image, np.ndarray, Tensor)):
                raise RunError(f"cannot predict on a {type(item).__name__}; give paths, PIL images or arrays")
            yield Source(position, item)
        elif not Path(item).is_dir():
            yield Source(os.fspath(item))
        elif found := list(images_under(Path(item), task.suffixes)):
            yield from map(Source, found)
        else:
            raise RunError(f"there are no {task.samples} in {item}")


def _from_array(array: Any) -> Image.Image:
    """NumPy's arrays have their channels last, and torch's tensors first."""
    if isinstance(array, Tensor):
        array = array.detach().cpu()
        array = (array.float() if array.is_floating_point() else array).movedim(0, -1 if array.ndim == 3 else 0).numpy()
    channels = array.shape[2] if array.ndim == 3 else int(array.ndim == 2)
    if channels not in (1, 3, 4) or not array.size:
        raise DataError("an array must be (height, width, 3), and a tensor (3, height, width), or grey or RGBA")
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        raise DataError(f"its {array.dtype} values have no known range; give uint8, or floats in [0, 1]")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
