"""A batch, and its assembly from examples.

Views are packed into a block of bytes for each key, with a row for each sample and its channels interleaved.
Several processes can so fill one batch, each its own rows.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Example = tuple[dict[Any, Tensor], Any]  # a sample's uint8 views by their keys, and its target
Shape = tuple[int, ...]


@dataclass
class Batch:
    """One rank's samples of one step. Images with boxes differ in shape, so their views and targets are lists."""

    views: dict[Any, Any]  # resolution -> uint8 (B, 3, r, r), channels-last; or, for a NativeView, a list
    targets: Any
    indices: Tensor  # each sample's position in the split

    def only(self, key: Any) -> "Batch":
        return Batch({key: self.views[key]}, self.targets, self.indices)


class Piece(NamedTuple):
    """All but the pixels of some consecutive rows of a batch."""

    first_row: int
    row_bytes: dict[Any, int]
    shapes: dict[Any, list[Shape]]
    targets: list[Any]
    positions: list[int]


class Collation(NamedTuple):
    row_bytes: Callable[[Any, Shape], int]  # from a key and the shape of any one of its views
    views: Callable[[Any, Tensor, list[Shape]], Any]  # from a key and a block (B, row bytes)
    targets: Callable[[list[Any]], Any]


def pack(
    examples: Iterable[Example],
    first_row: int,
    positions: list[int],
    collation: Collation,
    allocate: Callable[[dict[Any, int]], dict[Any, np.ndarray]],
) -> Piece:
    """Copy each view, as it comes, into the blocks (len(positions), row bytes) that `allocate(row_bytes)` gives."""
    piece = Piece(first_row, {}, {}, [], positions)
    for row, (views, target) in enumerate(examples):
        if not row:
            piece.row_bytes.update({key: collation.row_bytes(key, view.shape) for key, view in views.items()})
            blocks = allocate(piece.row_bytes)
        piece.targets.append(target)
        for key, view in views.items():
            pixels = view.numpy().transpose(*range(1, view.ndim), 0)
            blocks[key][row, : pixels.size].reshape(pixels.shape)[...] = pixels
            piece.shapes.setdefault(key, []).append(pixels.shape)
    return piece


def collate(blocks: dict[Any, Tensor], pieces: Sequence[Piece], collation: Collation) -> Batch:
    """The batch whose views lie in `blocks`. No pixel is copied."""
    pieces = sorted(pieces, key=lambda piece: piece.first_row)
    return Batch(
        {
            key: collation.views(key, block, [shape for piece in pieces for shape in piece.shapes[key]])
            for key, block in blocks.items()
        },
        collation.targets([target for piece in pieces for target in piece.targets]),
        torch.tensor([position for piece in pieces for position in piece.positions]),
    )


def stacked(block: Tensor, shapes: list[Shape]) -> Tensor:
    if len(set(shapes)) > 1:
        raise ValueError(f"views of different shapes cannot be stacked: {sorted(set(shapes))}")
    return block.view(len(block), *shapes[0]).movedim(-1, 1)


def listed(block: Tensor, shapes: list[Shape]) -> list[Tensor]:
    return [row[: math.prod(shape)].view(shape).movedim(-1, 0) for row, shape in zip(block, shapes, strict=True)]
