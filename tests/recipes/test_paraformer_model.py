from dataclasses import replace

import numpy as np
import pytest
import soxr
import torch
import torch.nn.functional as F

import treadle
from treadle.config.compose import compose, locate
from treadle.recipes.paraformer.cif import integrate
from treadle.recipes.paraformer.data import collate
from treadle.recipes.paraformer.frontend import at_speed, filter_banks
from treadle.recipes.paraformer.generated import speak
from treadle.recipes.paraformer.predict import pieces
from treadle.recipes.paraformer.settings import Objective, Shape
from treadle.recipes.paraformer.task import Paraformer, smoothed_divergence
from treadle.recipes.paraformer.text import SPECIAL, Vocabulary, error_rates

from kit import SGD, whole_batch_sgd

SHAPE = Shape(width=16, heads=2, hidden=24, encoder_blocks=2, bins=8, lfr_m=3, lfr_n=2)


def model(shape=SHAPE, **objective):
    torch.manual_seed(0)
    vocabulary = Vocabulary.derive(["a b c"], "words")
    return Paraformer(vocabulary, shape, Objective(**objective)).double()


def examples():
    rng = np.random.default_rng(0)
    sizes = [(30, 6), (1, 1), (9, 0), (3, 5), (17, 2)]  # One frame, no words, and more words than frames.
    return [
        (rng.normal(size=(frames, 24)), rng.integers(3, 6, words), np.zeros(0, np.uint8)) for frames, words in sizes
    ]


def test_cif_equals_integrating_and_firing_frame_by_frame():
    torch.manual_seed(0)
    frames, weights = torch.randn(40, 5).double(), torch.rand(40).double() * 1.6
    fired, held, vector = [], 0.0, 0
    for frame, weight in zip(frames, weights.tolist(), strict=True):
        while held + weight >= 1:
            fired.append(vector + (1 - held) * frame)
            weight, held, vector = weight - (1 - held), 0.0, 0
        held, vector = held + weight, vector + weight * frame
    torch.testing.assert_close(integrate(frames[None], weights[None], len(fired))[0], torch.stack(fired))


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_label_smoothing_is_the_divergence_from_the_smoothed_target(smoothing):
    logits, targets = torch.randn(9, 7), torch.arange(9) % 7
    wanted = torch.full((9, 7), smoothing / 6).scatter(1, targets[:, None], 1 - smoothing)
    expected = F.kl_div(logits.log_softmax(1), wanted, reduction="none").sum(1)
    torch.testing.assert_close(smoothed_divergence(logits, targets, smoothing), expected)


@pytest.mark.parametrize("kernel", [4, 11])
def test_padding_does_not_change_an_utterances_result(kernel):
    task, batch = model(replace(SHAPE, kernel=kernel)).eval(), collate(examples())
    for row, frames in zip(batch.features, batch.frames, strict=True):
        row[frames:] = 50
    together, lengths = task.recognise(*task.encode(batch.features, batch.frames))
    for example, logits, length in zip(examples(), together, lengths, strict=True):
        alone, own_length = task.recognise(*task.encode(*collate([example])[:2]))
        assert own_length == length
        torch.testing.assert_close(logits[:length], alone[0, :length])


@pytest.mark.parametrize("end_token", [True, False])
@pytest.mark.parametrize("per_token", [True, False])
def test_each_loss_term_has_its_own_count(end_token, per_token):
    def fresh():
        return model(replace(SHAPE, end_token=end_token), per_token=per_token, sampling_ratio=0)

    treadle.fit(cut := fresh(), examples(), collate=collate, batch_size=5, micro_batch=1, steps=1, optimizer=SGD)
    torch.testing.assert_close(cut.state_dict(), whole_batch_sgd(fresh(), collate(examples())))


def test_the_decoder_glances_at_a_share_of_its_errors_and_only_in_training():
    task, batch, calls = model(sampling_ratio=0.75), collate(examples()), []
    task.decoder.register_forward_hook(lambda _, inputs, logits: calls.append((inputs[0], logits)))
    task(batch)
    (plain, first), (glanced, _) = calls
    real = torch.arange(batch.targets.shape[1]) <= batch.tokens[:, None]
    changed = (plain != glanced).any(2)
    assert changed.sum(1).tolist() == ((real & (first.argmax(2) != batch.targets)).sum(1) * 3 // 4).tolist()
    assert changed.any() and not (changed & ~real).any()
    assert torch.equal(glanced[changed], task.decoder.embed(batch.targets)[changed])
    task.eval()(batch)
    assert len(calls) == 3


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_speed_perturbation_is_near_to_resampling(speed):
    samples, shape = speak(["ama", "eua", "oie"], np.random.default_rng(0)).astype(np.float32), Shape(bins=80)
    banks, truth = (next(filter_banks([x], shape)) for x in (samples, soxr.resample(samples, 16000 * speed, 16000)))
    warped, stretched = at_speed(banks, speed), at_speed(banks, 1, speed)
    assert abs(len(warped) - len(truth)) <= 1
    errors = [np.square(each[:90] - truth[:90]).mean() for each in (warped, stretched)]
    assert errors[0] < 0.6 * errors[1]


def test_blocks_and_pieces_lose_no_frame():
    samples = speak(["ama"] * 20, np.random.default_rng(0)).astype(np.float32)
    whole = next(filter_banks([samples], Shape()))
    cut = list(pieces(filter_banks(np.split(samples, [100, 7001, 7002, 60000]), Shape()), 150))
    np.testing.assert_allclose(np.concatenate(cut), whole, atol=1e-3)
    assert max(map(len, cut)) <= 150
    assert all(piece[0].max() < np.median(whole.max(1)) for piece in cut)  # Each starts in a pause.


@pytest.mark.parametrize("kind", ["words", "characters"])
def test_text_survives_its_tokens(kind):
    texts = ["所有只要处理 data 不管", "A B it's café", "", "x"]
    vocabulary = Vocabulary.derive(texts, kind)
    assert [vocabulary.decode(vocabulary.encode(text)) for text in texts] == texts
    assert vocabulary.encode(" cafe\u0301\u00a0X ") == vocabulary.encode("café x")


@pytest.mark.parametrize("marks", [["<space>"], ["▁", "▁he", "llo"], []])
def test_a_faultless_model_has_no_errors_with_any_kind_of_token_list(marks):
    vocabulary, text = Vocabulary([*SPECIAL, *marks, *"helowrd你好", "<unk>"]), "hello 你好 world"
    heard = vocabulary.decode(vocabulary.encode(text))
    assert heard == (text if marks else "h e l l o 你好 w o r l d")
    assert error_rates([vocabulary.as_spelled(text)], [heard]) == {"wer": 0, "cer": 0}


def test_error_rates_are_totals_over_the_set():
    rates = error_rates(["one two three", "", "你好吗"], ["One too", "oh", "你好"])
    assert rates == {"wer": 4 / 6, "cer": 9 / 14}


def test_large_is_the_published_shape():
    settings = compose(locate("paraformer/large")).model.model_dump(exclude_none=True)
    shape = Shape(**{name: value for name, value in settings.items() if hasattr(Shape, name)})
    with torch.device("meta"):
        task = Paraformer(Vocabulary([*SPECIAL, *map(str, range(8400)), "<unk>"]), shape, Objective(ctc_weight=0))
    assert round(sum(weight.numel() for weight in task.parameters()) / 1e6) == 220
