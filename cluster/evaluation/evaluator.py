"""An evaluation as each rank runs it: passes over the images, each of which ends in rows."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from cluster.distributed.context import Context, cudnn_settings
from cluster.evaluation.metrics import corruption_errors
from cluster.evaluation.plan import EvaluatedModel, EvaluationPlan
from cluster.runs import results
from cluster.runs.folder import PREDICTIONS, RESULTS
from cluster.runs.predictions import PredictionLog, Spool
from cluster.runs.recording import Recorder
from cluster.tasks.base import Scorer
from data_shards.batches import Batch
from data_shards.corruptions import CorruptedViews
from data_shards.loader import ShardLoader
from data_shards.manifest import ShardSet
from data_shards.native import Resolution
from data_shards.pool import LoaderPool
from data_shards.sources.imagenet_c import MIXED, split_name
from pacfno import cost
from pacfno.attacks import create_attack
from pacfno.backbones import imagenet_synsets
from pacfno.model import map_by_shape


def saved_results(plan: EvaluationPlan) -> dict[str, Any]:
    """What an earlier attempt finished, or results with no rows yet."""
    if plan.folder.has(RESULTS):
        saved = results.read_results(plan.folder)
        saved["data"] = plan.data | saved["data"]  # format 1 has no sizes
        results.mark_enlarged(saved["rows"], saved["data"])
        return saved
    config = plan.config
    return {
        "data": plan.data,
        "precision": config.precision,
        "seed": config.seed,
        "corruption_source": "published" if plan.published else "generated",
        "protocol": None,  # until there are corruption rows
        "severities": [],
        "denoising": {"wavelet": config.denoise_wavelet, "threshold": config.denoise_threshold}
        if config.denoise
        else None,
        "finished": [],
        "models": {},
        "attacks": {},
        "corruption_errors": [],
        "rows": [],
        "comparisons": [],
        "analysis": {},
    }


def evaluate(plan: EvaluationPlan, context: Context) -> None:
    summary = saved_results(plan)
    context.send_start(plan.config.precision)
    with closing(Evaluator(plan, context)) as evaluator, cudnn_settings():
        if context.rank == 0 and summary.get("predictions"):
            evaluator.resume_log(summary["predictions"])
        for number, (kind, name) in enumerate(plan.passes):
            if name in summary["finished"]:
                continue
            context.send("pass", name=name, number=number, passes=len(plan.passes))
            rows, recorder = evaluator.measure(kind, name)
            if context.rank == 0:
                summary["models"] = summary["models"] or {own.name: evaluator.costs(own) for own in plan.models}
                _add(summary, plan, kind, name, rows, recorder)
                summary["predictions"] = evaluator.log.publish(plan.folder)
                results.write_results(plan.folder, summary)
                context.send("saved")


class Cell(NamedTuple):
    """What one row is of."""

    severity: int | None
    resolution: int | str
    model: EvaluatedModel


class Evaluator:
    def __init__(self, plan: EvaluationPlan, context: Context) -> None:
        self.plan, self.config, self.context = plan, plan.config, context
        processes = self.config.loader.processes
        if processes is None and self.config.corruptions and not plan.published and context.cores > 1:
            processes = context.cores  # corruptions cost more than decoding, even beside a CPU model
        self.pool, self.log = LoaderPool(context.loader_processes(processes)), PredictionLog(plan.shards.classes)
        for evaluated in filter(None, (*plan.models, plan.source)):
            evaluated.to(context.device)

    def close(self) -> None:
        self.pool.close()
        self.log.close()
        for evaluated in filter(None, (*self.plan.models, self.plan.source)):
            evaluated.cpu()

    def resume_log(self, stamp: dict[str, int]) -> None:
        if self.plan.folder.has(PREDICTIONS):
            self.log.resume(self.plan.folder, stamp)
        else:
            self.context.send("note", text=f"{PREDICTIONS} is gone, so the new one lacks the finished passes.")

    def measure(self, kind: str, name: str) -> tuple[list[results.Row], Recorder]:
        """One pass. On rank 0, its lines go to `log`."""
        recorder, rows = Recorder(self.log, self.plan.shards.classes), []
        with Spool() as spool:
            scorers = {cell: cell.model.task.scorer(self.context, spool) for cell in self.cells(kind, name)}
            self.feed(kind, name, scorers)
            for cell, scorer in scorers.items():
                corruption, attack = name if kind == "corruption" else None, name if kind == "attack" else None
                score, asked = scorer.score(), self.plan.resolutions(cell.model, kind)
                rows.append(
                    results.make_row(cell.model.name, cell.resolution, score, corruption, cell.severity, attack)
                )
                if self.context.rank == 0 and cell.resolution in asked:
                    is_headline = kind == "clean" and cell.resolution == asked[-1]
                    recorder.add(rows[-1], score.outcomes, *self.source(kind, name, cell.severity), is_headline)
        names = [own.name for own in self.plan.models]
        return sorted(rows, key=lambda row: names.index(row["model"])), recorder

    def cells(self, kind: str, name: str) -> list[Cell]:
        """Those of one condition come together, since they are compared."""
        severities = self.config.severities if kind == "corruption" and name != MIXED else (None,)
        # Relative accuracy needs each model's clean score at its own size, asked for or not.
        wanted = {
            own: {*self.plan.resolutions(own, kind), *[own.model.size] * (kind == "clean")} for own in self.plan.models
        }
        resolutions = sorted(set().union(*wanted.values()), key=results.resolution_order)
        return [Cell(s, r, own) for s in severities for r in resolutions for own in wanted if r in wanted[own]]

    def feed(self, kind: str, name: str, scorers: dict[Cell, Scorer]) -> None:
        context, source = self.context, self.plan.source
        by_view: dict[tuple[int | None, Resolution], list[Cell]] = defaultdict(list)
        for cell in scorers:
            by_view[cell.severity, cell.model.view(cell.resolution)].append(cell)
        for batch in context.until_stopped(self.batches(kind, name, list(dict.fromkeys(view for _, view in by_view)))):
            for key, view in batch.views.items():
                images = context.images(view)
                if kind == "attack" and source:
                    images = self.attacked(name, source, images, batch)
                for cell in by_view[key]:
                    seen = self.attacked(name, cell.model, images, batch) if kind == "attack" and not source else images
                    with torch.no_grad(), context.autocast(self.config.precision):
                        scorers[cell].add(cell.model(seen), batch.only(key))

    def source(self, kind: str, name: str, severity: int | None) -> tuple[ShardSet, str]:
        """The shards and the split that a pass reads at a severity."""
        if self.plan.published and kind == "corruption" and severity:
            return self.plan.published, split_name(name, severity)
        return self.plan.shards, self.config.split

    def batches(self, kind: str, name: str, resolutions: list[Resolution]) -> Iterator[Batch]:
        """Views are keyed (severity, resolution), and targets count in the classes of the plan's data."""
        plan, config = self.plan, self.config
        if kind == "corruption" and not plan.published:
            loader = self.loader(plan.shards, config.split, resolutions)
            viewer = CorruptedViews(name, config.severities, resolutions, config.seed, plan.protocol)
            yield from self.counted(loader, loader.viewed(viewer))
            return
        numbers = {own: number for number, own in enumerate(plan.shards.classes)}
        for severity in config.severities if kind == "corruption" else (None,):
            shards, split = self.source(kind, name, severity)
            labels = torch.tensor([numbers[own] for own in shards.classes], device=self.context.device)
            loader = self.loader(shards, split, resolutions)
            for batch in self.counted(loader, loader.epoch()):
                targets = batch.targets if shards is plan.shards else labels[batch.targets]
                yield Batch({(severity, r): view for r, view in batch.views.items()}, targets, batch.indices)

    def loader(self, shards: ShardSet, split: str, resolutions: list[Resolution]) -> ShardLoader:
        context, config = self.context, self.config
        batch_size = config.batch_size or self.plan.models[0].task.eval_batch_sizes[context.device.type]
        return ShardLoader(
            shards,
            split,
            context.world_size * batch_size,
            resolutions,
            rank=context.rank,
            world_size=context.world_size,
            workers=self.pool,
            cache_bytes=int(config.loader.cache_gb * 1e9),
            device=context.device if context.on_gpu else None,
        )

    def counted(self, loader: ShardLoader, batches: Iterator[Batch]) -> Iterator[Batch]:
        done = 0
        for batch in batches:
            yield batch
            done += len(batch.targets)
            self.context.send("images", done=min(done * self.context.world_size, loader.count), count=loader.count)

    def attacked(self, name: str, model: EvaluatedModel, images: Any, batch: Batch) -> Any:
        if isinstance(images, list):
            return map_by_shape(
                lambda alike, at: self.attacked(name, model, alike, Batch({}, batch.targets[at], batch.indices[at])),
                images,
            )
        # Each image has noise of its own, so that the result does not depend on the number of workers.
        generators = (
            torch.Generator().manual_seed(hash((self.config.seed, index))) for index in batch.indices.tolist()
        )
        noise = torch.stack([torch.rand(images.shape[1:], generator=generator) for generator in generators])
        attack = create_attack(name, self.config.epsilon / 255, self.config.attack_steps)
        return attack(model, images, batch.targets.to(images.device), 2 * noise.to(images.device) - 1)

    def costs(self, evaluated: EvaluatedModel) -> dict[str, Any]:
        device, asked = self.context.device, self.plan.resolutions(evaluated, "clean")
        resolutions = [r for r in asked if isinstance(r, int)] or [evaluated.model.size]
        images = {str(r): torch.rand(1, *evaluated.model.input_shape(r), device=device) for r in resolutions}
        with self.context.autocast(self.config.precision):
            return {
                "size": evaluated.model.size,
                "seen_corruptions": list(evaluated.model.seen_corruptions),
                "parameters": sum(parameter.numel() for parameter in evaluated.parameters()),
                "gflops": {r: cost.operations(evaluated, image) / 1e9 for r, image in images.items()},
                "latency_ms": {r: cost.latency(evaluated, image) * 1e3 for r, image in images.items()},
                "device": torch.cuda.get_device_name(device)
                if device.type == "cuda"
                else f"CPU ({torch.get_num_threads()}-thread)",
            }


def _add(
    summary: dict[str, Any], plan: EvaluationPlan, kind: str, name: str, rows: list[results.Row], recorder: Recorder
) -> None:
    config, models = plan.config, summary["models"]
    for row in rows:
        if kind == "clean" and row["resolution"] == models[row["model"]]["size"]:
            models[row["model"]][results.headline_key(row)] = results.headline(row)
    for row in rows:
        results.set_relative(row, models[row["model"]].get(results.headline_key(row)))
        row["protocol"] = plan.protocol if kind == "corruption" else None
    results.mark_enlarged(rows, plan.data)
    summary["comparisons"] = summary.get("comparisons", []) + recorder.comparisons
    summary["analysis"] = summary.get("analysis", {}) | recorder.analysis
    if kind == "corruption":
        summary |= {"protocol": plan.protocol, "severities": list(config.severities)}
    summary["rows"] += [row for row in rows if not config.resolutions or row["resolution"] in config.resolutions]
    summary["finished"].append(name)
    if kind == "attack":
        strengths = asdict(create_attack(name, config.epsilon / 255, config.attack_steps))
        summary["attacks"][name] = {**strengths, "source": plan.source and plan.source.name}
    if set(plan.shards.classes) == set(imagenet_synsets(1000) or ()):
        summary["corruption_errors"] = corruption_errors(summary["rows"])
