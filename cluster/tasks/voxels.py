"""Classification of meshes, as occupancy grids."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cluster.tasks.base import IMAGE_OPTIONS, Input
from cluster.tasks.classification import Classification, labels
from data_shards import voxels
from data_shards.batches import Batch
from data_shards.kinds import grid_view
from data_shards.manifest import ShardSet
from pacfno.model import Model

if TYPE_CHECKING:
    from cluster.report.document import Figure


class VoxelClassification(Classification):
    kind = "voxels"
    samples = "meshes"
    suffixes = voxels.SUFFIXES
    unsupported = IMAGE_OPTIONS
    multi_resolution = False
    eval_resolutions = ()
    varies_in_size = False

    @staticmethod
    def read(content: bytes, name: str, model: Model) -> Input:
        return Input(grid_view(voxels.voxelise(content, name)), voxels.SIDE)

    @staticmethod
    def native(model: Model) -> int:
        return model.size

    @staticmethod
    def shown(content: memoryview) -> Image.Image:
        depth = np.sqrt(voxels.decode(content).mean(axis=1))
        return Image.fromarray((255 * (1 - np.rot90(depth))).astype(np.uint8))

    @staticmethod
    def mirror_pairs(analysis: dict[str, Any], shards: ShardSet, split: str) -> list[tuple[str, str]]:
        return []

    @staticmethod
    def contact_sheet(batch: Batch, classes: Sequence[str], resolutions: Sequence[int]) -> "Figure":
        from cluster.report.pictures import INPUTS, image_grid

        grids = batch.views[resolutions[0]][:, 0].float()
        columns = {f"along {axis}": grids.sum(dim=dim).sqrt() for dim, axis in enumerate("xyz", 1)}
        return image_grid(INPUTS, "Each grid, summed along each axis.", columns, labels(batch, classes))

    @staticmethod
    def figures(name: str, model: Model, batch: Batch, classes: Sequence[str]) -> list["Figure | None"]:
        return []
