"""The segmenter, the thresholds, the loss and the scores, against oracles and naive references."""

import importlib.util
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from treadle.recipes.sylber import streaming
from treadle.recipes.sylber.clips import Crops, Pieces, collate, pieces_of
from treadle.recipes.sylber.clustering import merged_clusters
from treadle.recipes.sylber.corpus import Corpus
from treadle.recipes.sylber.frames import HOP, LONGEST, Level
from treadle.recipes.sylber.generated import generated
from treadle.recipes.sylber.metrics import boundary_scores, purities
from treadle.recipes.sylber.segmenter import segment
from treadle.recipes.sylber.settings import Data, Model, SylberSettings
from treadle.recipes.sylber.small import SmallEncoder
from treadle.recipes.sylber.task import Sylber
from treadle.recipes.sylber.thresholds import Thresholds, crossing, norm_sums


@pytest.fixture(scope="module")
def published():
    if (package := importlib.util.find_spec("sylber")) is None or package.origin is None:
        pytest.skip("needs: pip install --no-deps sylber")
    return runpy.run_path(str(Path(package.origin).parent / "utils" / "segment_utils.py"))


@pytest.fixture(scope="module")
def babble():
    return generated(range(12), with_segments=True)


def syllabic(rng, rows, frames, width, noise=0.3):
    """A noisy vector for each stretch of frames, with some stretches silent."""
    stretches = np.cumsum(rng.random((rows, frames)) < 0.15, 1)
    vectors = (rng.standard_normal((rows, frames + 1, width)) + 0.5) * (rng.random((rows, frames + 1, 1)) > 0.15)
    x = np.take_along_axis(vectors, stretches[..., None], 1)
    return (0.7 * x + 0.3 * np.roll(x, 1, 1) + noise * rng.standard_normal(x.shape)) * 6 / width**0.5


@pytest.mark.parametrize("seed", range(40))
def test_the_segmenter_equals_the_published_one(published, seed):
    rng = np.random.default_rng(seed)
    time, merge = int(rng.choice([1, 2, 7, 90, 250])), rng.uniform(0.5, 0.95)
    x = syllabic(rng, 4, time, int(rng.choice([3, 16, 768])), rng.uniform(0, 0.6))
    x, frames = x.astype([np.float32, np.float64][seed % 2]), [time, *rng.integers(0, time + 1, 3)]
    expected = [published["get_segment"](row[:n], 2.6, merge).tolist() for row, n in zip(x, frames, strict=True)]
    assert [spans.tolist() for spans in segment(x, frames, 2.6, merge)] == expected


def test_the_segmenter_on_plain_cases():
    a, b, silent = [5.0, 0], [0, 5.0], [0.1, 0]
    x = np.array([[a, a, b, b, silent, b, a], [a] * 7, [silent] * 7, [a, a, [np.nan, 0], [np.inf, 0], b, b, b]])
    found = [spans.tolist() for spans in segment(x, [6, 3, 7, 7], 2.6, 0.8)]
    assert found == [[[0, 2], [2, 4], [5, 6]], [[0, 3]], [], [[0, 2], [4, 7]]]


def test_the_norm_threshold_is_where_the_densities_cross():
    assert Thresholds(Model()).norm == pytest.approx(2.5999, abs=1e-4)
    for moments in [(6, 1, 1, 1), (5, 0.1, 0.5, 2), (3, 2, 0.2, 0.01)]:
        point, (speech, silence) = crossing(*moments), np.reshape(moments, (2, 2))
        assert stats.norm.logpdf(point, speech[0], speech[1] ** 0.5) == pytest.approx(
            stats.norm.logpdf(point, silence[0], silence[1] ** 0.5), abs=1e-4
        )
    assert crossing(4, 0.01, 5, 0.01) == crossing(4, 0.01, 3.9, 0.01) == 2 and 0 < crossing(1, 0, 0, 0) < 1


def test_the_statistics_move_as_published_and_survive_a_missing_side(published):
    torch.manual_seed(0)
    ours, theirs = Thresholds(Model()), published["Thresholder"](6.10, 0.87, 0.34, 0.34, decay=0.9)
    for _ in range(5):
        teacher, student, valid = 8 * torch.rand(3, 50), torch.rand(3, 50), torch.rand(3, 50) < 0.8
        speech = teacher >= ours.norm
        ours.follow_norms({k: float(v) for k, v in norm_sums(teacher, student, speech, valid).items()}, 0.9)
        theirs.update_stats(teacher[speech & valid], student[~speech & valid])
        assert ours.norm == pytest.approx(float(theirs.get_threshold()), rel=1e-5)
    before = ours.norms.clone()
    ours.follow_norms({k: float(v) for k, v in norm_sums(teacher, student, valid, valid).items()}, 0.9)
    assert ours.norms[2:].equal(before[2:]) and not ours.norms[:2].equal(before[:2])


@pytest.mark.parametrize(
    ("rate", "settled"), [(lambda merge: 80 * merge**2, 0.25), (lambda merge: 5 * (0.1 / (1 - merge)) ** 0.1, 0.9)]
)
def test_the_merge_threshold_settles_whether_the_rate_is_steep_or_flat(rate, settled):
    thresholds = Thresholds(Model())
    for _ in range(100):
        thresholds.follow_rate(rate(thresholds.merge), 5)
    assert thresholds.merge == pytest.approx(settled, abs=0.005)


def scrambled_task(clips, **model):
    """With a student that differs from its teacher, and layers that all matter."""
    torch.manual_seed(0)
    task = Sylber(SmallEncoder(16, 3), SylberSettings(model=model))
    torch.nn.init.normal_(task.student.outlet.weight, std=0.3)
    task.calibrate(collate(clips))
    torch.nn.init.normal_(task.student.outlet.bias, std=0.3)
    return task


@pytest.mark.parametrize("own_segments", [False, True])
def test_the_loss_of_a_padded_batch_is_that_of_a_loop_over_segments(babble, own_segments):
    random.seed(0), np.random.seed(0)
    crops = Crops(babble[0], pieces_of(babble[0]), Data(mix_prob=1), None)
    clips = [crops[number] for number in range(4)]
    task, errors = scrambled_task(clips, own_segments=own_segments), []
    for one in (collate([clip]) for clip in clips):
        taught, heard = task.teacher(one.clean, one.frames)[0], task.student(one.noisy, one.frames)[0]
        own = segment(taught[None].numpy(), [len(taught)], task.thresholds.norm, task.thresholds.merge)[0]
        target = torch.zeros_like(taught)
        for start, end in own if own_segments else one.spans[0]:
            target[start:end] = taught[start:end].mean(0)
        errors.append((heard - target).square().sum(1))
    assert len({len(each) for each in errors}) > 1
    torch.testing.assert_close(task(collate(clips))["loss"], torch.cat(errors).mean(), rtol=1e-4, atol=0)
    with torch.autocast("cpu", torch.bfloat16):
        loss = task(collate(clips))["loss"]
    torch.testing.assert_close(loss, torch.cat(errors).mean(), rtol=0.1, atol=0)
    assert all(gradient.any() for gradient in torch.autograd.grad(loss, list(task.student.parameters())))


def test_each_step_of_stage_2_draws_one_merge_threshold(babble, monkeypatch):
    clips, drawn = [Pieces(babble[0], pieces_of(babble[0])).clip(0, 0, 20)], []
    task = scrambled_task(clips, own_segments=True, merge_threshold=0.8, merge_spread=0.5)
    monkeypatch.setattr("treadle.recipes.sylber.task.segment", lambda *given: drawn.append(given[3]) or segment(*given))
    for task.current_step in [0, *range(40)]:
        task(collate(clips))
    assert drawn[0] == drawn[1] and 0.8 <= min(drawn) < 0.82 and 0.88 < max(drawn) <= 0.9
    task.evaluate(collate(clips))
    assert drawn[-2:] == [0.8, 0.8]


def test_only_the_student_hears_the_mixing_at_the_published_rates_and_gains():
    def constant(value, frames):
        samples = np.full(frames * HOP, value, np.float32)
        return Corpus(["a"], lambda _, start, stop: samples[start:stop], np.array([frames]), [(0, 1, 0)], None, "")

    random.seed(0)
    speech = constant(1, 20)
    crops = Crops(speech, pieces_of(speech), Data(), noise=constant(-1, 3))
    clips = [crops[0] for _ in range(3000)]
    assert all((clip.clean == 1).all() for clip in clips)
    added = np.stack([clip.noisy - 1 for clip in clips])
    noise, voices = -added[added.sum(1) < 0], added[added.sum(1) > 0]
    assert (len(noise) / 3000, len(voices) / 3000) == pytest.approx((0.15, 0.05), abs=0.015)
    assert (noise.min(), noise.max()) == pytest.approx((0.05, 0.7), abs=0.01)
    assert (voices.max(1).min(), voices.max()) == pytest.approx((0.05, 0.2), abs=0.01)
    assert 0.65 < (voices == 0).mean(1).max() <= 0.7 and 0.35 < (voices[:, 0] == 0).mean() < 0.65


def test_crops_and_pieces_keep_their_segments_aligned():
    frames = 2 * LONGEST + 5
    ramp, spans = np.arange(frames, dtype=np.float32).repeat(HOP), np.arange(0, frames, 10)[:, None] + [0, 7]
    corpus = Corpus(["a"], lambda _, start, stop: ramp[start:stop], np.array([frames]), [(0, 1, 0)], [spans], "")
    pieces = pieces_of(corpus)
    assert np.array_equal(np.concatenate([clip.clean for clip in Pieces(corpus, pieces)]), ramp) and len(pieces) == 3
    for clip in (Crops(corpus, pieces, Data(crop=1), None)[number % 3] for number in range(20)):
        inside = [frame for start, end in clip.spans for frame in range(start, end)]
        assert len(clip.clean) == 50 * HOP and inside == np.flatnonzero(clip.clean[::HOP] % 10 < 7).tolist()


def test_the_envelope_finds_generated_syllables_and_nothing_in_silence(babble):
    corpus, syllables = babble
    assert boundary_scores([each / 50 for each in corpus.segments], list(syllables.values()))["r_value"] > 0.8
    for frames in (1, 2, 100):
        zeros = np.zeros(frames * HOP, np.float32)
        silence = Corpus([], lambda _, a, b, x=zeros: x[a:b], np.array([frames]), [Level.of([zeros])], None, "")
        assert silence.find_segments(0).shape == (0, 2)


def test_boundary_scores_by_hand():
    true = [[(0.1, 0.3, "a"), (0.3, 0.6, "b")], [(1.0, 1.5, "c")]]
    found = [[(0.15, 0.28), (0.28, 0.32), (0.32, 0.6)], [(0.8, 1.5)]]
    # Two hits, since a true boundary is hit once and an end of ours is no boundary; 4 found, 5 true.
    r_value = 1 - ((0.6**2 + 0.2**2) ** 0.5 + 0.4 / 2**0.5) / 2
    assert boundary_scores(found, true, 0) == pytest.approx(
        {"precision": 0.5, "recall": 0.4, "f1": 4 / 9, "r_value": r_value, "offset": 0}
    )
    late = boundary_scores([[(0.18, 0.38), (0.38, 0.6)]], true[:1])
    assert (late["offset"], late["precision"]) == (0.03, 1)
    assert boundary_scores([[], []], true)["f1"] == 0


def test_purities_by_hand():
    true = [[(0, 1, "B AA1"), (1, 2, "B AA0"), (2, 3, "K IY1")], [(0, 1, "K IY1")], []]
    found = [[(0, 0.9), (0.9, 1.1), (1.1, 2), (2, 3)], [(0, 1), (5, 6)], []]
    assert purities(found, true, [7, 1, 7, 7, 8, 2]) == {"syllable_purity": 0.75, "cluster_purity": 0.75}
    assert purities(found, true, [0, 1, 2, 3, 4, 5]) == {"syllable_purity": 1, "cluster_purity": 0.5}


def test_clustering_recovers_blobs():
    torch.manual_seed(0)
    blobs = torch.arange(300) % 5
    clusters = merged_clusters(10 * torch.eye(5)[blobs] + 0.5 * torch.randn(300, 5), 5)
    assert len(set(clusters)) == len(set(zip(blobs.tolist(), clusters, strict=True))) == 5
    assert len(merged_clusters(torch.ones(3, 2), 5)) == 3


def streamed(x, size):
    groups = streaming.syllables_in((x[start : start + size] for start in range(0, len(x), size)), 2.6, 0.8)
    return map(np.concatenate, zip(*groups, strict=True))


@pytest.mark.parametrize("size", [1, 17, 400])
def test_windows_give_the_segments_of_the_whole(size):
    x = syllabic(np.random.default_rng(size), 1, 400, 16)
    spans, embeddings = streamed(x[0], size)
    assert spans.tolist() == segment(x, [400], 2.6, 0.8)[0].tolist()
    np.testing.assert_allclose(embeddings, [x[0, start:end].mean(0) for start, end in spans])


def test_speech_without_a_pause_is_not_held_whole(monkeypatch):
    x, sizes = 5 * np.eye(2)[np.minimum(np.arange(3000) // 10, 100) % 2], []
    monkeypatch.setattr(streaming, "LONGEST", 100)
    monkeypatch.setattr(streaming, "segment", lambda *given: sizes.append(given[1][0]) or segment(*given))
    spans, _ = streamed(x, 95)
    assert max(sizes) <= 195 and spans[:100].tolist() == [[n, n + 10] for n in range(0, 1000, 10)]
    assert np.array_equal(spans[1:, 0], spans[:-1, 1]) and spans[-1, 1] == 3000


def test_windows_give_the_features_of_the_whole(babble):
    corpus = babble[0]
    encoder = scrambled_task([Pieces(corpus, pieces_of(corpus))[0]]).student.eval()
    samples = np.concatenate([corpus.read(index, 0, None) for index in range(4)])
    windows = list(streaming.feature_windows(encoder, np.array_split(samples, 7), size=70))
    assert len(windows) > 4
    np.testing.assert_allclose(np.concatenate(windows), streaming.encode(encoder, samples), atol=2e-3)
