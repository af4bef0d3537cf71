from pathlib import Path

import kaldi_native_fbank as kaldi
import numpy as np
import pytest
import scipy.io.wavfile
import soundfile
import torch

from treadle import InputError
from treadle.media.audio import cached_audio, find_audio, read_audio
from treadle.media.cache import Source
from treadle.media.fbank import dither_power, fbank, frame_count


def tones(rate, seconds=1.0):
    times = np.arange(int(rate * seconds)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * times) + 0.1 * np.sin(2 * np.pi * 1250 * times)) * np.hanning(len(times))


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "error"),
    [
        *(("a.wav", kind, 16000, 1, 0.02) for kind in ("PCM_U8", "ULAW", "ALAW")),
        *(("a.WAV", kind, 16000, 1, 1e-4) for kind in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        ("a.wav", "PCM_16", 8000, 3, 1e-3),
        ("é ü.flac", "PCM_24", 44100, 2, 1e-3),
        ("a.ogg", "VORBIS", 48000, 2, 0.03),
        ("a.mp3", "MPEG_LAYER_III", 22050, 1, 0.03),
    ],
)
def test_every_encoding_gives_the_same_samples(name, subtype, rate, channels, error):
    soundfile.write(name, tones(rate)[:, None] * np.linspace(0.5, 1.5, channels + 2)[1:-1], rate, subtype)
    samples = read_audio(Path(name))
    np.testing.assert_allclose(samples, tones(16000), atol=error)
    assert np.array_equal(cached_audio([Source(find_audio(Path()))])[0], samples)


def test_a_long_file_is_resampled_without_seams():
    soundfile.write("long.wav", tones(44100, 30), 44100, "FLOAT")
    np.testing.assert_allclose(read_audio(Path("long.wav")), tones(16000, 30), atol=1e-4)


@pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")
def test_real_wav_variants_equal_scipys_or_are_named(real_data):
    refused = 0
    for path in (path for path in (real_data / "wav_variants").glob("*.wav") if "ulaw" not in path.name):
        rate, theirs = scipy.io.wavfile.read(path)
        scale = 1 if theirs.dtype.kind == "f" else 2 ** (8 * theirs.itemsize - 1)
        try:
            ours = read_audio(path, rate, "first")
        except InputError as error:
            refused += path.name in str(error)
            continue
        expected = theirs.reshape(len(theirs), -1)[:, 0] / scale - (theirs.dtype.kind == "u")
        np.testing.assert_allclose(ours, expected, atol=1e-6)
    assert refused <= 4


def test_bad_audio_is_named():
    Path("page.wav").write_text("<html>")
    soundfile.write("nan.wav", np.full(9, np.nan), 16000, "FLOAT")
    soundfile.write("cut.wav", tones(16000), 16000)
    whole = Path("cut.wav").read_bytes()
    Path("cut.wav").write_bytes(whole[:5000])
    Path("streamed.wav").write_bytes(whole[:40] + b"\xff" * 4 + whole[44:])
    assert len(read_audio(Path("streamed.wav"))) == 16000
    for name, cause in (
        ("cut.wav", "cut off"),
        ("page.wav", "as audio"),
        ("nan.wav", "NaN"),
        ("gone.wav", "No such file"),
    ):
        with pytest.raises(InputError, match=f"list, line 7: .*{name}.*{cause}"):
            cached_audio([Source([Path(name)], "list, line 7")])


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.ogg", "a.mp3"])
def test_a_file_that_is_cut_off_is_refused(name):
    soundfile.write(name, np.random.default_rng(0).normal(0, 0.1, 160_000), 16000)
    path = Path(name)
    assert len(read_audio(path)) == 160_000
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(InputError, match=name):
        read_audio(path)


def test_a_link_back_up_finds_no_file_twice():
    Path("set/inner").mkdir(parents=True)
    Path("set/inner/a.wav").touch()
    Path("set/inner/up").symlink_to("..")
    assert find_audio(Path("set")) == [Path("set/inner/a.wav")]


def kaldis(samples, dither):
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type, options.mel_opts.num_bins = dither, "hamming", 80
    computer = kaldi.OnlineFbank(options)
    computer.accept_waveform(16000, (samples * 32768).tolist())
    return np.array([computer.get_frame(index) for index in range(computer.num_frames_ready)]).reshape(-1, 80)


@pytest.mark.parametrize("size", [399, 400, 559, 560, 9001])
def test_filter_banks_equal_kaldis(size):
    samples = torch.randn(size, generator=torch.Generator().manual_seed(size)) * 0.1 + 0.03
    np.testing.assert_allclose(fbank(samples), kaldis(samples, 0), atol=2e-3)
    assert len(fbank(samples)) == frame_count(size)


def test_dither_power_is_the_mean_of_kaldis_dither():
    np.testing.assert_allclose(dither_power(), np.exp(kaldis(np.zeros(480_000), 1)).mean(0), rtol=0.15)
