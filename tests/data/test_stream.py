import collections
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate

from treadle.data.cut import Cut
from treadle.data.examples import Examples, TensorExamples, examples_of
from treadle.data.order import shuffled
from treadle.data.stream import Stream

from kit import Noisy, assert_same, points


@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 17, 100, 1023, 50_001])
def test_each_epoch_is_another_permutation(size):
    epochs = shuffled(size, 5)(np.arange(3 * size)).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 7 or len({tuple(epoch) for epoch in epochs}) == 3


def test_orders_are_uniform_and_neighbours_unrelated():
    counts = collections.Counter(map(tuple, shuffled(4, 1)(np.arange(4 * 24_000)).reshape(-1, 4)))
    assert len(counts) == 24
    assert 850 < min(counts.values()) <= max(counts.values()) < 1150
    ids = shuffled(100_000, 2)(np.arange(100_000))
    assert abs(np.corrcoef(ids[:-1], ids[1:])[0, 1]) < 0.02
    assert abs(np.corrcoef(ids, np.arange(len(ids)))[0, 1]) < 0.02


def test_the_order_is_part_of_the_checkpoint_format():
    assert shuffled(10, 0)(np.arange(10)).tolist() == [0, 4, 9, 8, 7, 1, 6, 3, 5, 2]


@pytest.mark.parametrize("seed", range(10))
def test_a_seek_equals_walking_there(seed):
    draw = random.Random(seed)
    size, batch = draw.randint(1, 3000), draw.randint(1, 500)
    lengths = np.array([draw.randint(1, 50) for _ in range(size)])
    budget = draw.choice([None, 40, 900])
    walked = list(Stream(shuffled(size, seed), batch, lengths, budget).draws(0, 60))
    sought = Stream(shuffled(size, seed), batch, lengths, budget)
    assert sought.draw(walked[-1].start).ids.tolist() == walked[-1].ids.tolist()
    assert sought.steps_between(0, walked[-1].start + 1) == 60
    assert (np.concatenate([d.ids for d in walked]) == shuffled(size, seed)(np.arange(walked[-1].end))).all()
    for step, following in itertools.pairwise(walked):
        total = lengths[step.ids].sum()
        assert budget is None or total <= budget or len(step.ids) == 1
        assert len(step.ids) == batch or total + lengths[following.ids[0]] > budget


@pytest.mark.parametrize("seed", range(20))
def test_a_cut_gives_each_example_to_one_pass(seed):
    draw = random.Random(seed)
    ids, limit, ranks = np.arange(draw.randint(1, 40)), draw.randint(1, 12), draw.randint(1, 6)
    shares = [Cut(limit, rank, ranks).passes(ids) for rank in range(ranks)]
    assert sorted(int(i) for share in shares for part in share for i in part) == ids.tolist()
    assert all(0 < len(part) <= limit for share in shares for part in share)
    assert max(map(len, shares)) == Cut(limit, 0, ranks).most_passes(ids)


def test_a_gather_equals_collating_nested_subsets():
    dataset = Subset(Subset(points(), [5, -1, 7, 9, 30]), [4, 1, 0])
    examples, ids = examples_of(dataset, None, 0, "train"), np.array([2, 1, 1, 0])
    assert isinstance(examples, TensorExamples)
    assert_same(examples.batch(ids, ids), default_collate([dataset[i] for i in ids]))


def test_noise_depends_on_the_place_alone():
    ids, places = np.array([3, 3, 4]), np.array([10, 50, 11])
    together = Examples(Noisy(), None, 0, "train").batch(ids, places)[0]
    apart = [Examples(Noisy(), None, 0, "train").batch(ids[i : i + 1], places[i : i + 1])[0] for i in range(3)]
    assert_same(together, torch.cat(apart))
    assert not torch.equal(together[0], together[1])


def test_a_generator_that_is_used_rarely_is_seeded_too():
    class Rare:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return float(torch.rand(())) + (np.random.rand() if index > 7 else 0)

    late, fresh = Examples(Rare(), None, 0, "train"), Examples(Rare(), None, 0, "train")
    late.batch(np.arange(4), np.arange(4))
    assert late.batch(np.array([8, 9]), np.array([8, 9]))[1] == fresh.batch(np.array([9]), np.array([9]))[0]
