"""Figures that show images, and what a model does with them."""

import textwrap
from collections.abc import Mapping, Sequence

import torch
from PIL.Image import Image
from torch import Tensor

from cluster.report.document import Figure, canvas, render, styled
from cluster.report.lettering import is_drawable
from pacfno.diagnostics import feature_maps, spectral_response
from pacfno.fourier.pacfno import PACFNO
from pacfno.labels import readable
from pacfno.model import Model

INPUTS = "What a model is given"
NOISE = 0.18  # ImageNet-C's Gaussian noise at severity 3


@styled
def image_grid(title: str, caption: str, columns: Mapping[str, Tensor], classes: Sequence[str]) -> Figure:
    """A row for each image. A column is (B, 3, h, w) in colour, or (B, h, w) as a map."""
    figure, panels = canvas(0.3 + 1.25 * len(columns), 0.3 + 1.25 * len(classes), len(classes), len(columns))
    for column, (name, images) in enumerate(columns.items()):
        for row, image in enumerate(images):
            axes = panels[row * len(columns) + column]
            axes.imshow(
                (image.permute(1, 2, 0) if image.ndim == 3 else image).numpy(), interpolation="auto", cmap="magma"
            )
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_title(name if row == 0 else "", fontsize=8)
            axes.set_ylabel(_wrapped(readable(classes[row])) if column == 0 else "", fontsize=7)
    return render(title, caption, figure)


def _wrapped(name: str) -> str:
    """A name that cannot be drawn goes to the caption, and must be whole there."""
    return textwrap.fill(name, 18, max_lines=2) if is_drawable(name) else name


@styled
def image_row(title: str, caption: str, images: Sequence[Image]) -> Figure:
    columns = min(len(images), 4)
    rows = -(-len(images) // columns)
    figure, panels = canvas(3.3 * columns, 2.8 * rows, rows, columns)
    for axes, image in zip(panels, images, strict=False):
        axes.imshow(image)
    for axes in panels:
        axes.set_axis_off()
    return render(title, caption, figure)


@styled
def branch_responses(name: str, model: Model) -> Figure | None:
    if not isinstance(model.front, PACFNO):
        return None
    figure, (axes,) = canvas(6, 2.8)
    for branch, gains in enumerate(spectral_response(model.front), 1):
        axes.plot(gains.numpy(), label=f"branch {branch}")
    axes.set(xlabel="cycles across the image", ylabel="gain")
    axes.legend()
    caption = "The gain of each branch's first block, over all colours and directions. It is 1 before training."
    return render(f"Spectral response: {name}", caption, figure)


def noise_in_features(name: str, model: Model, view: Tensor, classes: Sequence[str]) -> Figure | None:
    clean = view.float() / 255
    noisy = (clean + NOISE * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    maps = feature_maps(model, torch.cat([clean, noisy]))
    if maps is None:
        return None
    channel = int(maps[: len(clean)].var(dim=(2, 3)).mean(dim=0).argmax())
    of_clean, of_noisy = maps[:, channel].chunk(2)
    columns = {"clean": clean, "its features": of_clean, "noisy": noisy, "its features ": of_noisy}
    caption = (
        f"Channel {channel}, the most varied, of the backbone's last {maps.shape[-1]}-px maps. The noise "
        f"is Gaussian, σ = {NOISE}."
    )
    return image_grid(f"Feature maps: {name}", caption, columns, classes)
