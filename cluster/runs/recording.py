"""From the scores of a pass to its rows, its lines of `predictions.csv`, and the analysis of its errors."""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from cluster.runs import analysis
from cluster.runs.predictions import PredictionLog
from cluster.runs.results import CONDITION, Row
from data_shards import survey
from data_shards.manifest import ShardSet


class Recorder:
    """Rank 0's account of one pass. Rows of one condition must come together, so that few outcomes are held."""

    def __init__(self, log: PredictionLog, classes: tuple[str, ...]) -> None:
        self.log, self.classes = log, classes
        self.analysis: dict[str, dict[str, Any]] = {}
        self.comparisons: list[dict[str, Any]] = []
        self._hits: dict[tuple[Any, ...], dict[str, np.ndarray]] = defaultdict(dict)
        self._files = cache(lambda shards, split: shards.files(split))
        self._sides = cache(survey.source_sides)

    def add(self, row: Row, outcomes: np.ndarray | None, shards: ShardSet, split: str, analysed: bool) -> None:
        """`outcomes` are of samples of `split`. A task that has none gets no more than its row."""
        if outcomes is None:
            return
        files = self._files(shards, split)
        self.log.add(row, outcomes, files)
        self._compare(row, analysis.hits(outcomes))
        if analysed:
            found = analysis.analyse(outcomes, self.classes, files, self._sides(shards, split))
            self.analysis[row["model"]] = {"resolution": row["resolution"], **found}

    def _compare(self, row: Row, hits: np.ndarray) -> None:
        condition = {key: row[key] for key in CONDITION}
        key = tuple(condition.values())[1:]
        if key not in self._hits:
            self._hits.clear()
        for other, theirs in self._hits[key].items():
            self.comparisons.append({**condition, "against": other, **analysis.paired_difference(hits, theirs)})
        self._hits[key][row["model"]] = hits
