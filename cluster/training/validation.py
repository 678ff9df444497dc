"""A run's validation, as each rank runs it. The last one also writes `predictions.csv`, and analyses the errors."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import Any

import torch
from torch import Tensor

from cluster.distributed.context import Context, cudnn_settings
from cluster.runs import results
from cluster.runs.predictions import PredictionLog, Spool
from cluster.runs.recording import Recorder
from cluster.tasks import find_task
from cluster.tasks.base import Scorer
from cluster.tasks.camera import Camera
from cluster.training.plan import TrainingPlan, model_name
from data_shards.batches import Batch
from data_shards.loader import ShardLoader
from data_shards.native import Resolution
from pacfno.model import Model, map_by_shape


class Validation:
    def __init__(
        self, plan: TrainingPlan, model: Model, context: Context, loader: Callable[..., ShardLoader], split: str
    ) -> None:
        self.plan, self.context, self.task, config = plan, context, find_task(model.config), plan.config
        self.views: dict[int | str, Resolution] = {r: r for r in plan.resolutions}
        if self.task.varies_in_size:
            self.views[results.NATIVE] = self.task.native(model)
        # Every image is degraded, and alike at each validation and in each run.
        degrade = plan.validation_degrade
        self.camera = Camera(degrade.always(), 0) if degrade.probability else None
        batch_size = math.ceil(config.batch_size / config.optimizer.accumulate)
        self.loader = loader(split, batch_size, resolutions=list(self.views.values()))
        self.data = results.describe_data(plan.shards, config.data, plan.validation_split, plan.validation_source)

    def run(self, model: Model, final: bool = False, brief: bool = False) -> dict[str, Any]:
        """The `rows` and, from rank 0's final one, the `analysis`. A `brief` one has only the headline row."""
        plan, rows = self.plan, []
        with Spool() as spool, closing(PredictionLog(plan.shards.classes)) as log:
            corruptions = (None, results.DEGRADED) if self.camera else (None,)
            headline = (None, list(self.views)[-1])
            conditions = [headline] if brief else [(own, r) for own in corruptions for r in self.views]
            scorers = {condition: self.task.scorer(self.context, spool) for condition in conditions}
            self._feed(model, scorers, final)
            recorder = Recorder(log, plan.shards.classes)
            for (corruption, resolution), scorer in scorers.items():
                score = scorer.score()
                rows.append(results.make_row(model_name(plan.config), resolution, score, corruption))
                if final and self.context.rank == 0:
                    analysed = (corruption, resolution) == headline
                    recorder.add(rows[-1], score.outcomes, plan.shards, plan.validation_source, analysed)
            log.publish(plan.folder)
        # A sweep's trial may be measured only at other sizes than its own.
        reference = next((results.headline(row) for row in rows if row["resolution"] == model.size), None)
        for row in rows:
            results.set_relative(row, reference)
        results.mark_enlarged(rows, self.data)
        return {"rows": rows} | ({"analysis": recorder.analysis} if final else {})

    @torch.no_grad()
    def _feed(self, model: Model, scorers: dict[tuple[str | None, int | str], Scorer], final: bool) -> None:
        with closing(self.loader.epoch()) as batches:
            for batch in self.context.until_stopped(batches):
                for (corruption, resolution), scorer in scorers.items():
                    view = self.views[resolution]
                    images = self.context.images(batch.views[view])
                    with self._precision(as_predict=final and resolution == results.NATIVE):
                        scorer.add(model(self._degraded(images, batch) if corruption else images), batch.only(view))

    def _degraded(self, images: Any, batch: Batch) -> Any:
        def degrade(alike: Tensor, rows: Any) -> Tensor:
            assert self.camera
            return self.camera(alike, alike.shape[-1], 0, batch.indices[rows])

        return map_by_shape(degrade, images) if isinstance(images, list) else degrade(images, slice(None))

    def _precision(self, as_predict: bool) -> AbstractContextManager[Any]:
        """The score that ships is taken in plain float32."""
        return cudnn_settings() if as_predict else self.context.autocast(self.plan.config.precision)
