import itertools

import numpy as np
import pytest

from treadle.data.recut import LengthCut, Recut, ladder, longest_below_rungs


def cost(passes, lengths, fixed):
    return sum(len(part) * lengths[part].max() + fixed for part in passes)


def ragged(rng, size):
    return np.ceil(rng.lognormal(3.3, 0.9, size)).astype(np.int64)


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_of_the_sorted_step_is_cheaper(seed):
    rng = np.random.default_rng(seed)
    lengths, limit, room, fixed = ragged(rng, 9), rng.integers(1, 10), rng.integers(50, 900), rng.integers(1, 80)
    passes = LengthCut(limit, lengths=lengths, recut=Recut(fixed, room)).passes(np.arange(9))
    order = np.argsort(lengths)
    every = (np.split(order, borders) for n in range(9) for borders in itertools.combinations(range(1, 9), n))

    def fits(part):
        return len(part) == 1 or (len(part) <= limit and len(part) * lengths[part].max() <= room)

    assert all(map(fits, passes))
    assert cost(passes, lengths, fixed) == min(cost(cut, lengths, fixed) for cut in every if all(map(fits, cut)))


@pytest.mark.parametrize("seed", range(60))
def test_each_example_is_in_one_pass_of_one_rank(seed):
    rng = np.random.default_rng(seed)
    lengths, ranks, limit = ragged(rng, 500) * (rng.random(500) > 0.05), rng.integers(1, 6), rng.integers(1, 300)
    ids, few, lockstep = rng.integers(500, size=rng.choice([1, 3, 16, 70, 300])), seed % 2, seed % 3 == 0
    terms = {"lengths": lengths, "recut": Recut(30, 2000, few), "lockstep": lockstep}
    terms["rungs"] = longest_below_rungs(lengths) if few else None
    shares = [LengthCut(limit, rank, ranks, **terms).passes(ids) for rank in range(ranks)]
    passes = [part for share in shares for part in share]
    assert sorted(np.concatenate(passes)) == list(range(len(ids)))
    assert all(len(part) <= limit and (len(part) - 1) * lengths[ids[part]].max() <= 2000 for part in passes)
    assert max(map(len, shares)) == LengthCut(limit, 0, ranks, **terms).most_passes(ids)
    assert sum(map(bool, shares)) == min(ranks, len(ids))


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_get_about_equal_work_with_little_padding(ranks, lockstep):
    lengths, slowest, mean = ragged(np.random.default_rng(0), 6400).clip(max=300), 0, 0
    steps = np.arange(6400).reshape(-1, 32 * ranks if ranks != 3 else 100)
    for ids in steps:
        cuts = [
            LengthCut(999, r, ranks, lengths=lengths, recut=Recut(30, 10**6), lockstep=lockstep) for r in range(ranks)
        ]
        costs = [cost(cut.passes(ids), lengths[ids], 30) for cut in cuts]
        slowest, mean = slowest + max(costs), mean + np.mean(costs)
    assert slowest < 1.15 * mean
    assert mean * ranks < 1.45 * lengths.sum()


def test_rounding_leaves_few_shapes():
    lengths = ragged(np.random.default_rng(0), 16000).clip(max=512)

    def areas(few):
        cut = LengthCut(
            16, lengths=lengths, recut=Recut(60, 10**6, few), rungs=longest_below_rungs(lengths) if few else None
        )
        passes = [ids[part] for ids in np.arange(16000).reshape(-1, 16) for part in cut.passes(ids)]
        assert not few or {len(ids) for ids in passes} <= set(ladder(16, 2))
        return [len(ids) * lengths[ids if cut.rung(ids) is None else cut.rung(ids)].max() for ids in passes]

    free, rounded = areas(False), areas(True)
    assert len(set(rounded)) < len(set(free)) / 6
    assert sum(rounded) < 1.12 * sum(free)
