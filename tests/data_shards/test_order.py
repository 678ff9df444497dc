import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_shards.order import EpochOrder, GroupedOrder, hold_out, share, whole_groups


def whole(count, batch, seed=0, epoch=0, shuffled=True):
    order = EpochOrder(count, batch, seed, epoch, shuffled)
    return order.positions(range(order.steps), range(batch))


@given(st.integers(1, 40), st.integers(1, 3000), st.integers(0, 39), st.integers(0, 99), st.booleans())
def test_no_sample_comes_twice_and_less_than_a_batch_is_left(batch, steps, extra, seed, shuffled):
    count = batch * steps + extra % batch
    positions = whole(count, batch, seed, shuffled=shuffled)
    assert positions.shape == (steps, batch)
    assert len(np.unique(positions)) == positions.size
    assert positions.min() >= 0 and positions.max() < count


@given(st.integers(1, 64), st.integers(1, 9), st.integers(1, 5), st.integers(0, 50))
def test_any_division_of_the_lanes_gives_the_same_steps(batch, ranks, processes, start):
    order, steps = EpochOrder(5000, batch, 1, 2), range(start, 5000 // batch)
    lanes = [share(share(range(batch), r, ranks), p, processes) for r in range(ranks) for p in range(processes)]
    pieces = [order.positions(steps, own) for own in lanes if own]
    assert np.array_equal(np.hstack(pieces), whole(5000, batch, 1, 2)[start:])
    assert np.ptp([len(share(range(batch), r, ranks)) for r in range(ranks)]) <= 1


@given(st.integers(1, 16), st.integers(1, 5), st.integers(0, 200))
def test_grouping_keeps_the_epochs_samples_on_any_ranks_and_from_any_step(batch, ranks, start):
    groups = np.random.default_rng(0).integers(3, size=4000)
    order, steps = GroupedOrder(EpochOrder(4000, batch, 1, 2), groups, 1, 2), 4000 // batch
    grouped = order.positions(range(steps), range(batch))
    assert sorted(grouped.flat) == sorted(whole(4000, batch, 1, 2).flat)
    assert (np.ptp(groups[grouped], axis=1) == 0).mean() > 0.95
    assert (np.diff(groups[grouped[:, 0]]) != 0).mean() > 0.5  # the groups do not come in runs
    pieces = [order.positions(range(start, steps), share(range(batch), rank, ranks)) for rank in range(ranks)]
    assert np.array_equal(np.hstack(pieces), grouped[start:])


def test_what_is_left_out_is_drawn_afresh():
    left_out = [frozenset(range(1000)) - set(whole(1000, 64, epoch=epoch).flat) for epoch in range(6)]
    assert len(set(left_out)) == 6 and not frozenset.intersection(*left_out)


@pytest.mark.parametrize("shuffled", [True, False])
def test_sorted_classes_mix_in_a_batch_as_in_a_true_shuffle(shuffled):
    labels = np.arange(200_000) // 2000
    ours = labels[whole(len(labels), 64, shuffled=shuffled)]
    true = np.random.default_rng(0).permutation(labels).reshape(-1, 64)
    distinct = [np.mean([len(set(batch)) for batch in batches]) for batches in (ours, true)]
    assert distinct[0] == pytest.approx(distinct[1], rel=0.02)
    assert (ours[8:] == ours[:-8]).mean() < (0.8 if shuffled else 0.03)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200))
def test_a_holdout_takes_its_share_of_each_class_and_never_all(labels):
    labels = np.array(labels)
    held = hold_out(labels, 0.2)
    for label in set(labels.tolist()):
        count, taken = (labels == label).sum(), held[labels == label].sum()
        assert abs(taken - 0.2 * count) < 1 and (count > 1) <= taken < count


def test_unlabelled_samples_are_never_held_out():
    assert hold_out(np.array([-1, 0, 0, -1, 1, 1, -1]), 0.5).tolist() == [0, 0, 1, 0, 0, 1, 0]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=60), st.floats(0.05, 0.9))
def test_a_holdout_divides_no_group_and_takes_no_whole_class(samples, fraction):
    labels, groups = np.array(samples).T
    held = whole_groups(hold_out(labels, fraction), labels, groups.astype(np.uint64))
    assert set(groups[held]) & set(groups[~held]) <= {0} and set(labels[~held]) == set(labels)


def test_a_holdout_of_groups_has_the_share_that_was_asked_for():
    groups = np.random.default_rng(0).permutation(np.arange(400, dtype=np.uint64) // 4)
    labels = np.append(groups.astype(int) % 2, [-1] * 50)
    held = whole_groups(hold_out(labels, 0.2), labels, np.append(groups + 1, np.zeros(50, np.uint64)))
    assert np.bincount(labels[held] + 1).tolist() == [0, 40, 40]
