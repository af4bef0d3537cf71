import numpy as np
import pytest

from treadle import InputError
from treadle.recipes.ipad import findings
from treadle.recipes.ipad.clips import Clips, Video, hold_out
from treadle.recipes.ipad.cycles import find_cycles
from treadle.recipes.ipad.exam import Exam, Trial, auc
from treadle.recipes.ipad.line import APPEARANCE_FAULTS, CYCLE, TIMING_FAULTS, Line
from treadle.recipes.ipad.scene import Scene
from treadle.recipes.ipad.scoring import Reading, cues, surroundings
from treadle.recipes.ipad.settings import Model

LINE = Line(7, (24, 32))


def counting(length):
    frames = np.arange(length, dtype=np.uint8).reshape(-1, 1, 1, 1)
    return Video("video", [frames], 0, range(length), phases=np.arange(length) / length)


def scored(scores):
    return [findings.Scored(index, None, score, score, 0.0, None, None) for index, score in enumerate(scores)]


def phase_misfit(phases, truth):
    """In cycles, apart from where the cycle is said to start."""
    turn = np.exp(2j * np.pi * (np.concatenate(phases) - np.concatenate(truth)))
    return abs(np.angle(turn / turn.mean())).max() / 2 / np.pi


@pytest.mark.parametrize("period", ["auto", 43, 54])
def test_phases_follow_cycles_of_varying_length_across_videos(period):
    takes = LINE.normal(3, 5 * CYCLE)
    cycles = find_cycles([take.frames for take in takes], period, fitted=2)
    assert cycles.period == pytest.approx(1 / np.mean([np.diff(take.cycles) for take in takes[:2]]), rel=0.01)
    assert phase_misfit(cycles.phases, [take.cycles for take in takes]) < 0.04
    assert (cycles.phases[0] == find_cycles([take.frames for take in takes[:2]], period).phases[0]).all()


def test_a_long_cycle_is_followed_too():
    take = LINE.take(0, 4 * CYCLE)
    cycles = find_cycles([take.frames.repeat(7, 0)], "auto")
    assert cycles.period == pytest.approx(7 / np.diff(take.cycles).mean(), rel=0.02)
    assert phase_misfit(cycles.phases, [take.cycles.repeat(7)]) < 0.04


def test_videos_of_one_cycle_each_are_recognised():
    take = LINE.take(0, 6 * CYCLE)
    cycles = find_cycles(np.split(take.frames, 1 + np.flatnonzero(np.diff(take.cycles // 1)))[1:-1], "auto")
    assert cycles.cut and cycles.period == pytest.approx(CYCLE, rel=0.1)


def test_no_cycle_is_found_in_noise_drift_or_stillness():
    noise = np.random.default_rng(0).normal(size=(3, 200, 1, 16, 16))
    for footage in (20 * noise, noise.cumsum(1), 0 * noise):
        assert find_cycles((128 + footage).astype(np.uint8), "auto") is None
    with pytest.raises(InputError, match="longest video has 200"):
        find_cycles(noise.astype(np.uint8), 500)


@pytest.mark.parametrize("fault", [*APPEARANCE_FAULTS, *TIMING_FAULTS])
def test_the_lines_labels_mark_its_faults(fault):
    take = LINE.take(1, 4 * CYCLE, fault)
    odd_pace = abs(np.diff(take.cycles, prepend=take.cycles[0] - 1 / CYCLE) * CYCLE - 1) > 0.2
    assert 8 <= take.faulty.sum() <= 1.5 * CYCLE
    assert odd_pace.any() == (fault in TIMING_FAULTS) and take.faulty[odd_pace].all()


@pytest.mark.parametrize("width", [1, 2, 5, 8])
def test_surroundings_are_the_nearest_whole_window(width):
    for length in range(12):
        starts = [max(0, min(item - width // 2, length - width)) for item in range(length)]
        expected = [(tuple(range(length)[s : s + width]), item - s) for item, s in enumerate(starts)]
        assert list(surroundings(range(length), width)) == expected


def test_clips_stay_within_their_video_and_cover_what_they_should():
    videos = [counting(6), counting(9)]

    def listed(ends):
        clips = Clips(videos, 4, ends)
        return [(tuple(clips[i]["frames"].flatten().tolist()), clips[i]["place"]) for i in range(len(clips))]

    assert listed("shift") == [each for length in (6, 9) for each in surroundings(range(length), 4)]
    assert [clip[0] for clip, _ in listed("omit")] == [*range(3), *range(6)]
    assert listed("wrap")[4][0] == (4, 5, 0, 1)
    assert sorted(Clips(videos, 4, "wrap")[i]["phase"] for i in range(6)) == pytest.approx(np.arange(6) / 6)


def test_held_out_frames_never_train():
    (train,), (held,) = hold_out([counting(50)], 0.2, cut=False)
    assert (train.frames.max(), held.frames.min(), Clips([held], 4, "omit")[0]["phase"]) == (39, 40, np.float32(0.84))
    assert [len(video) for video in hold_out(list(map(counting, range(10, 20))), 0.2, cut=False)[1]] == [12, 17]


@pytest.mark.parametrize(("pace", "error"), [(1, 0), (0, 1.2), (-1, 2.4), (3, 2.4)])
def test_the_period_check_measures_frames_off_the_ramp_across_the_cycles_end(pace, error):
    readings = [Reading(0, (0.9 + pace * frame / 40) % 1) for frame in range(30)]
    timing = [each.timing for each in cues(readings, Model(period_window=5), 40)]
    assert timing[2:-2] == pytest.approx([error] * 26, abs=1e-9)


def test_auc_counts_pairs():
    random = np.random.default_rng(0)
    scores, faulty = random.integers(8, size=60), random.random(60) < 0.3
    assert auc(scores, faulty) == pytest.approx((np.sign(scores[faulty, None] - scores[~faulty]).mean() + 1) / 2)


def test_the_test_footage_sets_neither_scale_nor_threshold():
    random, scene = np.random.default_rng(0), Scene(np.zeros((1, 1, 1), np.uint8), 1, 1, 1, 10, None)
    trials = [Trial(counting(20), np.full(20, faulty)) for faulty in (False, True)]
    model, normal = Model(smoothing=1, period_window=0, false_alarms=0.05), random.random(200)
    errors, phases = np.concatenate([normal, random.random(20) / 2, 5 + random.random(20)]), random.random(240)
    alone = Exam(model, scene, [counting(200)], []).grade(normal, phases[:200])
    metrics = Exam(model, scene, [counting(200)], trials).grade(errors, phases)
    assert metrics.items() >= alone.items()
    assert (normal > alone["appearance_median"] + alone["threshold"] * alone["appearance_spread"] + 1e-9).sum() == 9
    assert [metrics[name] for name in ("auc", "recall", "false_alarms", "mean_frame_auc")] == [1, 1, 0, 0.5]


def test_intervals_bridge_short_gaps():
    found = findings.intervals(scored([2, 0, 5, 0, 0, 3, 3, 0, 0, 0, 4]), threshold=1, gap=2)
    assert [(each.first_frame, each.last_frame, each.peak_frame) for each in found] == [(0, 2, 2), (5, 6, 5), (10,) * 3]


def test_what_predict_keeps_is_bounded_and_holds_the_peaks(monkeypatch):
    monkeypatch.setattr(findings, "POINTS", 16)
    scores = np.random.default_rng(0).random(1000)
    scores[[10, 11, 700]] = 5, 6, 7
    curve, worst = findings.Curve(), findings.Worst(gap=4)
    for each in scored(scores):
        curve.add(each)
        worst.add(each)
    assert [point[2] for point in curve.points] == [scores[at : at + 64].max() for at in range(0, 1000, 64)]
    kept = {each.frame for each in worst.frames()}
    assert len(kept) == findings.WORST and kept & {10, 11, 700} == {11, 700}
