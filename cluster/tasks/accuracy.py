"""A classifier's score, with its outcome for every sample."""

import numpy as np
import torch
from torch import Tensor

from cluster.distributed.context import Context
from cluster.runs.analysis import balanced_accuracy, calibration_error, hits
from cluster.runs.predictions import NO_CLASS, OUTCOME, Spool
from cluster.runs.results import Score, accuracy
from data_shards.batches import Batch

HELD_BATCHES = 64  # on the device, so that the host seldom waits for it
MAX_LOSS = 100.0  # of one sample, so that the mean is always a number


class Accuracy:
    """Logits that are not finite hit nothing."""

    def __init__(self, context: Context, spool: Spool) -> None:
        self.context, self.spool, self.top5 = context, spool, 0
        self.held: list[tuple[Tensor, ...]] = []
        self.loss = self.brier = 0.0  # sums over the samples
        self.places: list[slice] = []

    def add(self, outputs: Tensor, batch: Batch) -> None:
        best = outputs.topk(min(5, outputs.shape[1])).indices
        best = torch.where(outputs.isfinite().all(dim=1, keepdim=True), best, NO_CLASS)
        log_p = outputs.float().log_softmax(dim=1)
        p, loss = outputs.float().softmax(dim=1), -log_p.gather(1, batch.targets.to(log_p.device)[:, None])[:, 0]
        brier = (p.square().sum(dim=1) - 2 * (-loss).exp() + 1) / 2
        losses = loss.nan_to_num(MAX_LOSS).clamp(max=MAX_LOSS), brier.nan_to_num(1)
        self.held.append((batch.indices, batch.targets, best, p.amax(dim=1), *losses))
        if len(self.held) == HELD_BATCHES:
            self.places.append(self.spool.put(self._taken()))

    def _taken(self) -> np.ndarray:
        if not self.held:
            return np.empty(0, OUTCOME)
        columns = (torch.cat(own).cpu().numpy() for own in zip(*self.held, strict=True))
        positions, labels, best, probability, loss, brier = columns
        self.held.clear()
        self.top5 += int((best == labels[:, None]).any(axis=1).sum())
        self.loss, self.brier = self.loss + float(loss.sum(dtype=float)), self.brier + float(brier.sum(dtype=float))
        return np.asarray(
            np.rec.fromarrays([positions, labels, best[:, 0], np.nan_to_num(probability)], OUTCOME), OUTCOME
        )

    def score(self) -> Score:
        own = np.concatenate([*map(self.spool.get, self.places), self._taken()])
        parts, top5, loss, brier = zip(*self.context.gather((own, self.top5, self.loss, self.brier)), strict=True)
        outcomes = np.concatenate(parts)
        outcomes = outcomes[np.argsort(outcomes["position"])]
        count, metrics, _ = accuracy(len(outcomes), int(hits(outcomes).sum()), sum(top5))
        metrics |= {"balanced": balanced_accuracy(outcomes), "ece": calibration_error(outcomes)}
        # Further digits depend on the batching.
        metrics |= {"loss": round(sum(loss) / count, 3), "brier": round(100 * sum(brier) / count, 2)}
        return Score(count, metrics, outcomes)
