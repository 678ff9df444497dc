"""`keep_best` and early stopping. They go by training images that are held out, so validation stays unbiased."""

from statistics import fmean

import torch
from torch import Tensor

from cluster.runs import results
from cluster.training import checkpoint
from cluster.training.validation import Validation
from pacfno.model import Model


class Selection:
    """The scores so far, and the weights of the best. It is the same on every rank, and is part of a checkpoint."""

    def __init__(self, held_out: Validation, patience: int | None, last_stage: range, balanced: bool) -> None:
        self.held_out, self.patience, self.last_stage, self.balanced = held_out, patience, last_stage, balanced
        self.scores: dict[int, tuple[float, float]] = {}  # step -> accuracy, and minus the loss, which breaks ties
        self.weights: dict[str, Tensor] = {}

    @property
    def best_step(self) -> int:
        return max(self.scores, key=self.scores.__getitem__)

    @property
    def end(self) -> int:
        """The step at which training ends. Only the last stage is cut short."""
        best = self.best_step if self.scores else 0
        since = [step for step in self.scores if step > max(best, self.last_stage.start)]
        return max(since) if self.patience and len(since) >= self.patience else self.last_stage.stop

    def score(self, step: int, model: Model) -> None:
        """By the mean over all of a validation's rows. A step is scored once."""
        if step in self.scores:
            return
        rows = self.held_out.run(model)["rows"]
        accuracy = fmean(row["metrics"]["balanced"] if self.balanced else results.headline(row) for row in rows)
        self.scores[step] = accuracy, -fmean(row["metrics"].get("loss") or 0 for row in rows)
        if self.best_step == step:
            self.weights = checkpoint.snapshot({"best": model.state_dict()})["best"]

    def summary(self) -> dict[str, object]:
        scores = {str(step): accuracy for step, (accuracy, _) in self.scores.items()}
        return {"best_step": self.best_step, "held_out_scores": scores}

    def state(self) -> dict[str, dict[str, Tensor]]:
        scores = {str(step): torch.tensor(own, dtype=torch.float64) for step, own in self.scores.items()}
        return {"best": self.weights, "held_out": scores}

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        scores = sorted((int(step), tuple(own.tolist())) for step, own in state.get("held_out", {}).items())
        self.scores, self.weights = dict(scores), state.get("best", {})
