"""An evaluation as each rank runs it: passes over the images, each of which ends in rows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from cluster.distributed.context import Context, cudnn_settings
from cluster.evaluation.metrics import corruption_errors
from cluster.evaluation.plan import EvaluatedModel, EvaluationPlan
from cluster.runs import results
from cluster.runs.folder import RESULTS
from data_shards.batches import Batch
from data_shards.corruptions import CorruptedViews
from data_shards.loader import ShardLoader
from data_shards.manifest import ShardSet
from data_shards.pool import LoaderPool
from data_shards.sources.imagenet_c import split_name
from pacfno import cost
from pacfno.attacks import create_attack
from pacfno.backbones import imagenet_synsets


def saved_results(plan: EvaluationPlan) -> dict[str, Any]:
    """What an earlier attempt finished, or results with no rows yet."""
    if plan.folder.has(RESULTS):
        return results.read_results(plan.folder)
    config = plan.config
    return {
        "data": plan.data,
        "precision": config.precision,
        "seed": config.seed,
        "corruption_source": "published" if plan.published else "generated",
        "denoising": {"wavelet": config.denoise_wavelet, "threshold": config.denoise_threshold}
        if config.denoise
        else None,
        "finished": [],
        "models": {},
        "attacks": {},
        "corruption_errors": [],
        "rows": [],
    }


def evaluate(plan: EvaluationPlan, context: Context) -> None:
    summary = saved_results(plan)
    context.send_start(plan.config.precision)
    with closing(Evaluator(plan, context)) as evaluator, cudnn_settings():
        for number, (kind, name) in enumerate(plan.passes):
            if name in summary["finished"]:
                continue
            context.send("pass", name=name, number=number, passes=len(plan.passes))
            rows = evaluator.measure(kind, name)
            if context.rank == 0:
                summary["models"] = summary["models"] or {own.name: evaluator.costs(own) for own in plan.models}
                _add(summary, plan, kind, name, rows)
                results.write_results(plan.folder, summary)
                context.send("saved")


class Evaluator:
    def __init__(self, plan: EvaluationPlan, context: Context) -> None:
        self.plan, self.config, self.context = plan, plan.config, context
        processes = self.config.loader.processes
        if processes is None and self.config.corruptions and not plan.published and context.cores > 1:
            processes = context.cores  # corruptions cost more than decoding, even beside a CPU model
        self.pool = LoaderPool(context.loader_processes(processes))
        for evaluated in filter(None, (*plan.models, plan.source)):
            evaluated.to(context.device)

    def close(self) -> None:
        self.pool.close()
        for evaluated in filter(None, (*self.plan.models, self.plan.source)):
            evaluated.cpu()

    def measure(self, kind: str, name: str) -> list[results.Row]:
        context, plan = self.context, self.plan
        severities = self.config.severities if kind == "corruption" else (None,)
        # Relative accuracy needs each model's clean score at its own size, asked for or not.
        wanted = {own: {*plan.resolutions(own, kind), *[own.model.size] * (kind == "clean")} for own in plan.models}
        resolutions = sorted(set().union(*wanted.values()))
        cells = [(own, s, r) for own in plan.models for s in severities for r in sorted(wanted[own])]
        scorers = {cell: cell[0].task.scorer(context) for cell in cells}
        for batch in context.until_stopped(self.batches(kind, name, resolutions)):
            for (severity, resolution), view in batch.views.items():
                images = context.images(view)
                if kind == "attack" and plan.source:
                    images = self.attacked(name, plan.source, images, batch)
                for evaluated in (own for own in plan.models if resolution in wanted[own]):
                    white_box = kind == "attack" and not plan.source
                    seen = self.attacked(name, evaluated, images, batch) if white_box else images
                    with torch.no_grad(), context.autocast(self.config.precision):
                        scorers[evaluated, severity, resolution].add(
                            evaluated(seen), batch.only((severity, resolution))
                        )
        corruption, attack = name if kind == "corruption" else None, name if kind == "attack" else None
        return [
            results.make_row(own.name, r, scorer.score(), corruption, s, attack)
            for (own, s, r), scorer in scorers.items()
        ]

    def batches(self, kind: str, name: str, resolutions: list[int]) -> Iterator[Batch]:
        """Views are keyed (severity, resolution), and targets count in the classes of the plan's data."""
        plan, config = self.plan, self.config
        if kind == "corruption" and not plan.published:
            loader = self.loader(plan.shards, config.split, resolutions)
            yield from self.counted(
                loader, loader.viewed(CorruptedViews(name, config.severities, resolutions, config.seed))
            )
            return
        shards = plan.published if plan.published and kind == "corruption" else plan.shards
        labels = torch.tensor([plan.shards.classes.index(own) for own in shards.classes], device=self.context.device)
        for severity in config.severities if kind == "corruption" else (None,):
            loader = self.loader(shards, split_name(name, severity) if severity else config.split, resolutions)
            for batch in self.counted(loader, loader.epoch()):
                targets = batch.targets if shards is plan.shards else labels[batch.targets]
                yield Batch({(severity, r): view for r, view in batch.views.items()}, targets, batch.indices)

    def loader(self, shards: ShardSet, split: str, resolutions: list[int]) -> ShardLoader:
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

    def attacked(self, name: str, model: EvaluatedModel, images: Tensor, batch: Batch) -> Tensor:
        # Each image has noise of its own, so that the result does not depend on the number of workers.
        generators = (
            torch.Generator().manual_seed(hash((self.config.seed, index))) for index in batch.indices.tolist()
        )
        noise = torch.stack([torch.rand(images.shape[1:], generator=generator) for generator in generators])
        attack = create_attack(name, self.config.epsilon / 255, self.config.attack_steps)
        return attack(model, images, batch.targets.to(images.device), 2 * noise.to(images.device) - 1)

    def costs(self, evaluated: EvaluatedModel) -> dict[str, Any]:
        device, resolutions = self.context.device, self.plan.resolutions(evaluated, "clean")
        images = {str(r): torch.rand(1, *evaluated.model.input_shape(r), device=device) for r in resolutions}
        with self.context.autocast(self.config.precision):
            return {
                "size": evaluated.model.size,
                "parameters": sum(parameter.numel() for parameter in evaluated.parameters()),
                "gflops": {r: cost.operations(evaluated, image) / 1e9 for r, image in images.items()},
                "latency_ms": {r: cost.latency(evaluated, image) * 1e3 for r, image in images.items()},
                "device": torch.cuda.get_device_name(device)
                if device.type == "cuda"
                else f"CPU ({torch.get_num_threads()}-thread)",
            }


def _add(summary: dict[str, Any], plan: EvaluationPlan, kind: str, name: str, rows: list[results.Row]) -> None:
    config, models = plan.config, summary["models"]
    for row in rows:
        if kind == "clean" and row["resolution"] == models[row["model"]]["size"]:
            models[row["model"]][results.headline_key(row)] = results.headline(row)
    for row in rows:
        results.set_relative(row, models[row["model"]].get(results.headline_key(row)))
    summary["rows"] += [row for row in rows if not config.resolutions or row["resolution"] in config.resolutions]
    summary["finished"].append(name)
    if kind == "attack":
        strengths = asdict(create_attack(name, config.epsilon / 255, config.attack_steps))
        summary["attacks"][name] = {**strengths, "source": plan.source and plan.source.name}
    if set(plan.shards.classes) == set(imagenet_synsets(1000) or ()):
        summary["corruption_errors"] = corruption_errors(summary["rows"])
