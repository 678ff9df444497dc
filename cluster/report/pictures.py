"""Figures that show images, and what a model does with them."""

import textwrap
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cluster.report.document import Plate, canvas, plate, styled
from pacfno.diagnostics import feature_maps, spectral_response
from pacfno.fourier.pacfno import PACFNO
from pacfno.labels import readable
from pacfno.model import Classifier

NOISE = 0.18  # ImageNet-C's Gaussian noise at severity 3


@styled
def image_grid(title: str, caption: str, columns: Mapping[str, Tensor], classes: Sequence[str]) -> Plate:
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
            axes.set_ylabel(textwrap.fill(readable(classes[row]), 18, max_lines=2) if column == 0 else "", fontsize=7)
    return plate(title, caption, figure)


def views_grid(views: Mapping[int, Tensor], classes: Sequence[str], title: str = "What a model is given") -> Plate:
    return image_grid(
        title,
        "Each image at each resolution, before any front.",
        {f"{r} px": view for r, view in views.items()},
        classes,
    )


@styled
def branch_responses(name: str, model: Classifier) -> Plate | None:
    if not isinstance(model.front, PACFNO):
        return None
    figure, (axes,) = canvas(6, 2.8)
    for branch, gains in enumerate(spectral_response(model.front), 1):
        axes.plot(gains.numpy(), label=f"branch {branch}")
    axes.set(xlabel="cycles across the image", ylabel="gain")
    axes.legend()
    caption = "The gain of each branch's first block, over all colours and directions. It is 1 before training."
    return plate(f"Spectral response: {name}", caption, figure)


def noise_in_features(name: str, model: Classifier, view: Tensor, classes: Sequence[str]) -> Plate | None:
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
