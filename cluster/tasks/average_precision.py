"""COCO's average precision."""

import io
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.runs.results import Score
from data_shards.batches import Batch
from pacfno.detector import Objects

METRICS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")


class AveragePrecision:
    """pycocotools, in the pixels of the original images. The ranks' boxes are gathered, so it is exact."""

    def __init__(self, context: Context) -> None:
        if not find_spec("pycocotools"):
            raise RunError("detection needs an extra; run `pip install 'pacfno[detection]'`")
        self.context = context
        self.images: dict[int, tuple[list[dict[str, Any]], list[dict[str, Any]]]] = {}  # position -> true, found

    def add(self, outputs: list[Objects], batch: Batch) -> None:
        (views,) = batch.views.values()
        for position, view, true, found in zip(batch.indices.tolist(), views, batch.targets, outputs, strict=True):
            original = box_scale(*true["size"].tolist())
            boxes = found["boxes"].cpu().double() * original / box_scale(view.shape[2], view.shape[1])
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
            self.images[position] = (
                _records(
                    true["boxes"] * original, category_id=true["labels"], area=true["areas"], iscrowd=true["crowd"]
                ),
                _records(boxes, category_id=found["labels"], area=areas, score=found["scores"]),
            )

    def score(self) -> Score:
        from pycocotools.cocoeval import COCOeval

        images = dict(sorted(item for own in self.context.gather(self.images) for item in own.items()))
        categories = {record["category_id"] for true, _ in images.values() for record in true}
        with redirect_stdout(io.StringIO()):
            sets = (_coco({id: both[side] for id, both in images.items()}, categories) for side in (0, 1))
            evaluation = COCOeval(*sets, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        # −1 stands for a size of which there is no object.
        values = (100 * float(value) if value >= 0 else None for value in evaluation.stats)
        metrics = dict(zip(METRICS, values, strict=False))
        return Score(len(images), metrics | {"ap": metrics["ap"] or 0.0})


def box_scale(width: int, height: int) -> Tensor:
    """Turns (left, top, right, bottom) from fractions of the sides into pixels."""
    return torch.tensor([width, height] * 2, dtype=torch.float64)


def _records(boxes: Tensor, **columns: Tensor) -> list[dict[str, Any]]:
    columns["bbox"] = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _coco(images: dict[int, list[dict[str, Any]]], categories: set[int]) -> Any:
    from pycocotools.coco import COCO

    records = (record | {"image_id": id} for id, own in images.items() for record in own)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": id} for id in images],
        "categories": [{"id": id} for id in categories],
        "annotations": [record | {"id": id} for id, record in enumerate(records, 1)],  # 0 would mean no match
    }
    coco.createIndex()
    return coco
