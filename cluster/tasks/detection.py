"""Object detection, with torchvision's losses."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor

from cluster.distributed.context import Context
from cluster.report.drawing import with_boxes
from cluster.report.lettering import Key
from cluster.runs.predictions import Spool
from cluster.tasks.average_precision import AveragePrecision, box_scale
from cluster.tasks.base import IMAGE_OPTIONS, Input, Prediction, Task, csv_cells, prediction
from data_shards.batches import Batch
from data_shards.images import Picture
from data_shards.views import as_tensor, detection_views, reduced_pixels
from pacfno.detector import Objects
from pacfno.model import Model

if TYPE_CHECKING:
    from cluster.report.document import Figure

MIN_SIDE = 0.01  # pixels; COCO has a few boxes with no width
SHOWN_SCORE = 0.5  # the least of a detection in a report


class Detection(Task):
    kind = "boxes"
    unsupported = (*IMAGE_OPTIONS, "loss", "balance")
    min_classes = 1
    fixed_shapes = False
    eval_batch_sizes: ClassVar[dict[str, int]] = {"cpu": 2, "cuda": 2}
    draws_predictions = True

    def examples(self, batch: Batch, resolution: int, step: int) -> list[list[Any]]:
        views = batch.views[resolution]
        return [self.context.images(views), list(map(self._objects, views, batch.targets))]

    def _objects(self, view: Tensor, target: Objects) -> Objects:
        """A crowd region is no object to learn."""
        boxes = (target["boxes"].clamp(0, 1) * box_scale(view.shape[2], view.shape[1])).float()
        kept = ~target["crowd"] & (boxes[:, 2:] - boxes[:, :2] > MIN_SIDE).all(dim=1)
        objects = {"boxes": boxes, "labels": target["labels"]}
        return {key: values[kept].to(self.context.device, non_blocking=True) for key, values in objects.items()}

    def loss(self, model: Callable[..., Any], *examples: Any) -> Tensor:
        return len(examples[0]) * torch.stack([loss.float() for loss in model(*examples).values()]).sum()

    @staticmethod
    def scorer(context: Context, spool: Spool) -> AveragePrecision:
        return AveragePrecision(context)

    @staticmethod
    def select_classes(outputs: list[Objects], columns: Tensor) -> list[Objects]:
        def selected(found: Objects) -> Objects:
            kept, labels = (found["labels"][:, None] == columns).nonzero(as_tuple=True)
            return {key: values[kept] for key, values in found.items()} | {"labels": labels}

        return list(map(selected, outputs))

    @staticmethod
    def read(content: bytes, name: str, model: Model) -> Input:
        picture = Picture(content, model.white_level, strict=True)
        (view,) = detection_views(reduced_pixels(picture, model.size), [model.size])
        return Input(view, min(view.shape[1:]), (picture.width, picture.height))

    @staticmethod
    def predictions(model: Model, output: Objects, given: Input, top: int, least_score: float) -> list[Prediction]:
        scale = box_scale(*given.original) / box_scale(given.pixels.shape[2], given.pixels.shape[1])
        columns = (output["labels"], output["scores"], output["boxes"].cpu() * scale)
        return [
            prediction(model, label, score) | {"box": [round(edge, 1) for edge in box]}
            for label, score, box in zip(*(column.tolist() for column in columns), strict=True)
            if score >= least_score
        ]

    @staticmethod
    def csv_lines(predictions: list[Prediction]) -> list[dict[str, Any]]:
        return [
            csv_cells(own) | dict(zip(("left", "top", "right", "bottom"), own["box"], strict=True))
            for own in predictions
        ]

    @staticmethod
    def draw(content: bytes, predictions: list[Prediction], model: Model) -> Image:
        boxes, names = torch.tensor([own["box"] for own in predictions]), [own["name"] for own in predictions]
        scores = [f"{own['probability']:.0%}" for own in predictions]
        key = Key({name: number for number, name in enumerate(model.classes, 1)})  # a file has no caption
        return with_boxes(as_tensor(Picture(content, model.white_level).pixels()), boxes, names, key, scores)

    @staticmethod
    def contact_sheet(batch: Batch, classes: Sequence[str], resolutions: Sequence[int]) -> "Figure":
        from cluster.report.pictures import INPUTS, image_row

        drawn, key = [], Key()
        for view, target in zip(batch.views[max(resolutions)], batch.targets, strict=True):
            boxes = target["boxes"] * box_scale(view.shape[2], view.shape[1])
            drawn.append(with_boxes(view, boxes, [classes[label] for label in target["labels"].tolist()], key))
        return image_row(INPUTS, f"The images, with their annotations.{key.caption()}", drawn)

    @staticmethod
    @torch.no_grad()
    def figures(name: str, model: Model, batch: Batch, classes: Sequence[str]) -> list["Figure | None"]:
        from cluster.report.pictures import image_row

        drawn, key = [], Key()
        for view in batch.views[model.size]:
            (found,) = model([view / 255])
            shown = found["scores"] >= SHOWN_SCORE
            names = [model.classes[label] for label in found["labels"][shown].tolist()]
            drawn.append(with_boxes(view, found["boxes"][shown], names, key))
        return [image_row(f"Detections: {name}", f"Those with a score of {SHOWN_SCORE} or more.{key.caption()}", drawn)]
