"""Log-mel filter banks that equal Kaldi's with a Hamming window, `snip_edges` and no energy floor."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

_PREEMPHASIS = 0.97
_LOWEST_HERTZ = 20


def frame_count(samples: int, rate: int = 16000) -> int:
    """Windows are 25 ms long and 10 ms apart, and only whole ones count."""
    return max(0, 1 + (samples - rate // 40) // (rate // 100))


@functools.lru_cache(8)
def _tables(rate: int, bins: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The window, and triangles that are even on the mel scale, as (frequencies, bins)."""

    def mel(hertz: Tensor) -> Tensor:
        return 1127 * torch.log1p(hertz / 700)

    with torch.inference_mode(False), torch.device("cpu"):
        size = 1 << (rate // 40 - 1).bit_length()
        low, high = mel(torch.tensor([_LOWEST_HERTZ, rate / 2], dtype=torch.float64)).tolist()
        spacing = (high - low) / (bins + 1)
        centres = low + spacing * torch.arange(1, bins + 1, dtype=torch.float64)
        mels = mel(torch.arange(size // 2 + 1, dtype=torch.float64) * rate / size)
        triangles = (1 - (mels[:, None] - centres).abs() / spacing).clamp(min=0)
        window = torch.hamming_window(rate // 40, periodic=False, dtype=torch.float64) * 32768
        return window.float().to(device), triangles.float().to(device)


def bin_centres(rate: int = 16000, bins: int = 80) -> Tensor:
    """In hertz."""
    low, high = (math.log1p(hertz / 700) for hertz in (_LOWEST_HERTZ, rate / 2))
    return 700 * torch.linspace(low, high, bins + 2, dtype=torch.float64)[1:-1].expm1()


def dither_power(rate: int = 16000, bins: int = 80) -> Tensor:
    """The mean energy that Kaldi's `dither=1`, white noise of one 16-bit step, adds to each bin."""
    size = rate // 40
    return fbank(torch.eye(size) / 32768, rate, bins)[:, 0].exp().sum(0)


def fbank(samples: Tensor, rate: int = 16000, bins: int = 80) -> Tensor:
    """(..., samples) of full scale 1 to (..., frames, bins), in fp32. A frame depends on its own window alone."""
    window, triangles = _tables(rate, bins, samples.device)
    if samples.shape[-1] < len(window):
        return samples.new_zeros((*samples.shape[:-1], 0, bins), dtype=torch.float32)
    with torch.autocast(samples.device.type, enabled=False):
        samples, size, shift = samples.float(), len(window), rate // 100
        raw = samples.unfold(-1, size, shift)
        mean = raw.mean(-1, keepdim=True)
        # Emphasis is linear, so it is done once on the signal, not on each of the overlapping windows.
        emphasised = torch.sub(samples, F.pad(samples[..., :-1], (1, 0)), alpha=_PREEMPHASIS)
        frames = samples.new_zeros((*raw.shape[:-1], 2 * (len(triangles) - 1)))
        frames[..., :size] = emphasised.unfold(-1, size, shift)
        frames[..., 0] = raw[..., 0] * (1 - _PREEMPHASIS)
        frames[..., :size].sub_(mean * (1 - _PREEMPHASIS)).mul_(window)
        spectrum = torch.fft.rfft(frames)
        power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
        return (power @ triangles).clamp_(min=torch.finfo(torch.float32).eps).log_()
