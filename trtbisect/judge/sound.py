"""Compare waveforms by what can be heard of them."""

import numpy as np

from trtbisect.core.arrays import Array

_WINDOW = 1024
# The ear's critical bands, spaced on the mel scale for a usual sample rate.
_BANDS = 24
_TOP_HERTZ, _MEL_KNEE_HERTZ = 12_000, 700


def is_signal(row: Array) -> bool:
    """One long run of samples."""
    return row.size >= 4 * _WINDOW and row.size == max(row.shape)


def is_waveform(row: Array) -> bool:
    """Sound changes little from one sample to the next, unlike a list of scores."""
    return is_signal(row) and bool(np.std(np.diff(row.reshape(-1))) < np.std(row))


def magnitude_spectra(waveform: Array) -> Array:
    """Frames by frequencies. These hide a shift of the whole wave."""
    padded = np.pad(waveform.reshape(-1), _WINDOW)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[:: _WINDOW // 4]
    return np.abs(np.fft.rfft(frames * np.hanning(_WINDOW)))


def band_spectra(waveform: Array) -> Array:
    """Frames by critical bands. These also hide how the harmonics' phases interfere."""
    spectra = magnitude_spectra(waveform)
    mels = np.log1p(np.linspace(0, _TOP_HERTZ, spectra.shape[1]) / _MEL_KNEE_HERTZ)
    place = mels / mels[-1] * (_BANDS + 1)
    triangles = np.maximum(1 - np.abs(place[:, None] - np.arange(1, _BANDS + 1)), 0)
    return np.sqrt(spectra**2 @ triangles)
