"""Inputs in, a model's predictions out, in this process."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy
from itertools import count
from pathlib import Path
from typing import Any

import torch

from cluster.distributed.context import Context, cudnn_settings
from cluster.errors import RunError
from cluster.inference.config import PredictionConfig
from cluster.inference.inputs import Source, list_sources
from cluster.runs.results import to_csv
from cluster.tasks import find_task
from cluster.tasks.base import Input, Task
from data_shards import storage
from data_shards.errors import DataError
from data_shards.parallel import usable_cores
from pacfno.model import Model
from pacfno.onnx_backbone import fastest_backbone

MANY = 200  # inputs, which repay the second that it takes to hand a backbone to onnxruntime
Record = dict[str, Any]  # `image`, with its `resolution` and `predictions`, or its `error`


def predict(model: Model, images: Any, config: PredictionConfig) -> list[Record]:
    """A record for each input, in order. The model is left as it was."""
    task = find_task(model.config)
    if config.draw and not task.draws_predictions:
        raise RunError("--draw is for a detector's boxes, and this model is a classifier; leave it out")
    sources = list(list_sources(images, task))
    context = Context(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    model, size = _for_inference(model, context.device), task.eval_batch_sizes[context.device.type]
    model = copy(model)
    model.white_level = config.white_level or model.white_level
    with ThreadPoolExecutor(usable_cores()) as pool, cudnn_settings(), torch.no_grad():
        if not context.on_gpu and len(sources) >= MANY:
            model._modules = model._modules | {"backbone": fastest_backbone(model, pool)}  # `copy` shares the table
        groups = (sources[first : first + size] for first in range(0, len(sources), size))
        records = [record for group in groups for record in _predict_batch(model, group, config, context, pool)]
    if config.draw:
        _draw(model, sources, records, storage.absolute(config.draw))
    if config.csv:
        lines = (line for record in records for line in _lines(record, task))
        storage.write(storage.absolute(config.csv), to_csv(lines).encode(errors="backslashreplace"))
    return records


def _lines(record: Record, task: type[Task]) -> list[dict[str, Any]]:
    """A file that could not be read, or in which nothing was found, still has its line."""
    first = {"file": record["image"], "resolution": record.get("resolution"), "predicted": None, "name": None}
    first |= {"probability": None, "error": record.get("error")}
    return [first | own for own in task.csv_lines(record.get("predictions", [])) or [{}]]


def _for_inference(model: Model, device: torch.device) -> Model:
    placed = all(own.dtype == torch.float32 and own.device.type == device.type for own in model.parameters())
    ready = placed and not any(module.training for module in model.modules())
    return model if ready else deepcopy(model).to(device, torch.float32).eval()


def _predict_batch(
    model: Model, sources: Sequence[Source], config: PredictionConfig, context: Context, pool: ThreadPoolExecutor
) -> list[Record]:
    task = find_task(model.config)
    records: list[Record] = [{"image": source.name} for source in sources]
    reads = [pool.submit(lambda own: task.read(own.content(), str(own.name), model), source) for source in sources]
    readable: list[tuple[Record, Input]] = []
    for record, read in zip(records, reads, strict=True):
        try:
            readable.append((record, read.result()))
        except DataError as error:
            record["error"] = str(error)
    outputs = model(context.images([given.pixels for _, given in readable])) if readable else []
    for (record, given), output in zip(readable, outputs, strict=True):
        found = task.predictions(model, output, given, config.top, config.least_score)
        record |= {"resolution": given.resolution, "predictions": found}
    return records


def _draw(model: Model, sources: Sequence[Source], records: Sequence[Record], folder: str) -> None:
    """A file that is there already is kept, and the new one is numbered."""
    taken = set(storage.sizes(folder))
    for source, record in zip(sources, records, strict=True):
        if "error" not in record:
            name, file = next(name for name in _names(str(source.name)) if name not in taken), io.BytesIO()
            find_task(model.config).draw(source.content(), record["predictions"], model).save(file, "JPEG", quality=92)
            taken.add(name)
            record["drawn"] = storage.join(folder, name)
            storage.write(record["drawn"], file.getvalue())


def _names(source: str) -> Iterator[str]:
    return (f"{Path(source).stem}.boxes{f'-{number}' * (number > 1)}.jpg" for number in count(1))
