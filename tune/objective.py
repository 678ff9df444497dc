"""What trials are ranked by: a mean over the validation rows that the recipe trains for, less the price of cost."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from cluster.runs.results import NATIVE, Row, headline
from tune.config import CostConfig


@dataclass(frozen=True)
class Objective:
    resolutions: tuple[int, ...]  # whichever a trial trains at; with none, each image is scored at its own size
    metric: str  # "brier", "top1" or "ap"
    degraded: bool = False  # validation has degraded rows too
    cost: CostConfig | None = None

    def rows(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row["resolution"] in (self.resolutions or (NATIVE,))]

    def result(self, rows: list[Row], relative_cost: float = 1) -> dict[str, Any]:
        """The `objective`, the `score` before cost is weighed, and the `accuracy` in the same rows."""
        rows = self.rows(rows)
        accuracy = fmean(map(headline, rows))
        # A user's own task may have a scorer without the Brier score.
        is_smooth = self.metric == "brier" and "brier" in rows[0]["metrics"]
        score = 100 - fmean(row["metrics"]["brier"] for row in rows) if is_smooth else accuracy
        price = self.cost.weight * math.log2(relative_cost) if self.cost else 0
        return {"objective": score - price, "score": score, "accuracy": accuracy}

    @property
    def accuracy_name(self) -> str:
        return "AP" if self.metric == "ap" else "top-1"

    @property
    def score_name(self) -> str:
        return "100 − Brier score" if self.metric == "brier" else self.accuracy_name

    @property
    def views(self) -> str:
        sizes = f"{', '.join(map(str, self.resolutions))} px" if self.resolutions else "native size"
        return f"at {sizes}" + ", clean and degraded" * self.degraded

    def describe(self) -> str:
        price = f", less {self.cost.weight:g} for each doubling of {self.cost.measure}" if self.cost else ""
        return f"{self.score_name} {self.views}{price}"
