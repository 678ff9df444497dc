"""Which samples make up each step: a pure function of the seed, the epoch and the global batch size.

With S steps in an epoch, the split is cut into short blocks of consecutive samples. The blocks are
permuted and joined, and the result is rotated. Lane i is positions [iS, (i + 1)S) of that, and step k
takes the k-th sample of every lane. Readers divide the lanes, so each reads only its own bytes, in
runs as long as a block, and there is no shuffle buffer to save.
"""

import numpy as np

LONGEST_BLOCK = 32
# In shards sorted by class a block is all one label, which a lane would repeat for as many steps.
LONGEST_SORTED_BLOCK = 4
MOST_HELD_OUT = 50  # of a class
GROUPED_STEPS = 64  # whose samples are dealt anew, so that each step has one shape
ASPECT_BINS = 2 ** np.linspace(-1, 1, 7) * 1.001  # torchvision's; a square goes with the slightly tall


class EpochOrder:
    def __init__(self, count: int, batch_size: int, seed: int, epoch: int, shuffled: bool = True) -> None:
        self.count, self.batch_size, self.steps = count, batch_size, count // batch_size
        random = np.random.default_rng([seed, epoch])
        typical = min(max(self.steps // 32, 1), LONGEST_BLOCK if shuffled else LONGEST_SORTED_BLOCK)
        # Lengths vary, so that the lanes' reads do not all fall due at one step.
        shortest, longest = typical - typical // 2, typical + typical // 2
        ends = np.cumsum(random.integers(shortest, longest + 1, count // shortest + 1))
        edges = np.concatenate([[0], ends[ends < count], [count]])
        permutation = random.permutation(len(edges) - 1)
        lengths = np.diff(edges)[permutation]
        self._joined_ends = np.cumsum(lengths)
        self._shifts = edges[permutation] - (self._joined_ends - lengths)
        self._rotation = int(random.integers(count))

    def positions(self, steps: range, lanes: range) -> np.ndarray:
        """(len(steps), len(lanes)): each sample's position in the split."""
        joined = (np.array(steps)[:, None] + np.array(lanes) * self.steps + self._rotation) % self.count
        return joined + self._shifts[np.searchsorted(self._joined_ends, joined, side="right")]


class GroupedOrder:
    """The same samples, sorted by their `groups` within each stretch of steps, whose batches are then shuffled.

    A lane's samples are no longer consecutive, so this is for large images, which are worth a read each.
    """

    def __init__(self, order: EpochOrder, groups: np.ndarray, seed: int, epoch: int) -> None:
        self.order, self.groups, self.seed = order, groups, [seed, epoch]

    def positions(self, steps: range, lanes: range) -> np.ndarray:
        first = steps.start - steps.start % GROUPED_STEPS
        dealt = np.concatenate([self._stretch(start) for start in range(first, steps.stop, GROUPED_STEPS)])
        return dealt[steps.start - first : steps.stop - first, lanes.start : lanes.stop]

    def _stretch(self, start: int) -> np.ndarray:
        steps = range(start, min(start + GROUPED_STEPS, self.order.steps))
        drawn = self.order.positions(steps, range(self.order.batch_size)).ravel()
        batches = drawn[np.argsort(self.groups[drawn], kind="stable")].reshape(len(steps), -1)
        return np.random.default_rng([*self.seed, 1 + start]).permutation(batches)


def aspect_groups(widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Images of one group need little padding to share a batch."""
    return np.digitize(widths / heights, ASPECT_BINS).astype(np.uint8)


def share(whole: range, part: int, parts: int) -> range:
    """One of `parts` consecutive pieces, whose lengths differ by at most one."""
    return whole[len(whole) * part // parts : len(whole) * (part + 1) // parts]


def hold_out(labels: np.ndarray, fraction: float, most_per_class: int = MOST_HELD_OUT) -> np.ndarray:
    """A mask of the last `fraction` of each class. A class of two or more is on both sides. Label -1 is no class."""
    labelled, labels = labels >= 0, labels + 1
    by_class = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    held = np.minimum(np.clip(np.round(counts * fraction), 1, most_per_class), counts - 1)
    mask = np.empty(len(labels), dtype=bool)
    mask[by_class] = np.arange(len(labels)) >= np.repeat(np.cumsum(counts) - held, counts)
    return mask & labelled


def whole_groups(held: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """About as many samples of each class as `held` has, dividing no group. Every class keeps a sample to train on.

    A group counts towards its first sample's class. Group 0 is no group: each of its samples stands alone.
    """
    labels, alone = labels + 1, (groups == 0) * np.arange(len(groups), dtype=groups.dtype)
    keys = np.stack([groups, alone], axis=1)
    _, first, group, sizes = np.unique(keys, axis=0, return_index=True, return_inverse=True, return_counts=True)
    order = np.argsort(labels[first], kind="stable")
    home, before = labels[first][order], np.cumsum(sizes[order]) - sizes[order]
    chosen = np.empty(len(first), dtype=bool)
    last = np.append(home[1:] != home[:-1], True)
    chosen[order] = (before - before[np.searchsorted(home, home)] < np.bincount(labels, held)[home]) & ~last
    emptied = np.bincount(labels, ~chosen[group]) == 0
    chosen[group[emptied[labels]]] = False
    return chosen[group]
