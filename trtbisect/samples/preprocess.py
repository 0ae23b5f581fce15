"""What --preprocess, --mean, --std and --bgr do to a picture or a sound."""

from dataclasses import dataclass

import numpy as np

from trtbisect.core.arrays import Array
from trtbisect.core.errors import InputError
from trtbisect.core.options import Kind, Options
from trtbisect.samples import scales
from trtbisect.samples.flags import parse_numbers, parse_span
from trtbisect.samples.media import Recording
from trtbisect.samples.scales import Scale

_SOUND_UNITS = [scales.SIGNED, scales.PCM]
_PICTURE_UNITS = [scales.UNIT, scales.BYTE, scales.SIXTEEN_BITS]
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Preprocessing:
    scale: Scale | None
    """None leaves the choice to the model."""
    mean: list[float]
    std: list[float]
    bgr: bool

    @classmethod
    def of(cls, options: Options, kind: Kind) -> "Preprocessing":
        mean = [0.0] if options.mean is None else parse_numbers(options.mean, "--mean")
        std = [1.0] if options.std is None else parse_numbers(options.std, "--std")
        standardises = options.mean is not None or options.std is not None
        word = None if options.preprocess is None else options.preprocess.strip().lower()
        if min(std) <= 0:
            raise InputError("--std must be above 0, as in 0.229,0.224,0.225.")
        if kind is Kind.AUDIO and (options.bgr or word == "imagenet"):
            raise InputError("--bgr and --preprocess imagenet are for pictures. Leave them out.")
        if word == "imagenet":
            if standardises:
                raise InputError("--preprocess imagenet has its own --mean and --std. Give either.")
            mean, std = (values[::-1] if options.bgr else values for values in _IMAGENET)
            return cls(scales.UNIT, mean, std, options.bgr)
        scale = None
        if word is not None:
            if (span := parse_span(word)) is None or not 0 < span[1] - span[0] < 1e30:
                raise InputError(
                    f"Cannot read --preprocess {word[:100]!r}. Give imagenet, or a range such as "
                    "0..1, 0..255 or -1..1."
                )
            scale = Scale(*span)
        elif standardises:
            # A mean or a deviation lies within the data, so its size tells the unit.
            size = max(*map(abs, mean), *std)
            ladder = _SOUND_UNITS if kind is Kind.AUDIO else _PICTURE_UNITS
            scale = next((fitting for fitting in ladder if size <= fitting.peak), ladder[-1])
        return cls(scale, mean, std, options.bgr)

    def apply(self, planes: Array, source: Recording, scale: Scale) -> Array:
        """`planes` are cut from `source`, and have their channels first."""
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (1, len(planes)):
                raise InputError(
                    f"{flag} has {len(values)} values, and the input {len(planes)} channel(s). "
                    "Give one value, or one for each channel."
                )
        if not keeps_values(source, scale) and source.bounds:
            low, high = source.bounds
            planes = Scale(*scale.bounds).place((planes.astype(np.float64) - low) / (high - low))
        mean, std = (np.reshape(v, (-1, *[1] * (planes.ndim - 1))) for v in (self.mean, self.std))
        return ((planes[::-1] if self.bgr else planes) - mean) / std

    def describe(self, scale: Scale) -> str:
        parts = [f"scaled to {scale}"]
        if (self.mean, self.std) != ([0], [1]):
            mean, std = (",".join(f"{v:g}" for v in values) for values in (self.mean, self.std))
            parts.append(f"less {mean}, over {std}")
        return ", ".join(parts + ["in BGR order"] * self.bgr)


def keeps_values(source: Recording, scale: Scale) -> bool:
    """A 12-bit scan in a 16-bit file is already on its scale, and floats have no other."""
    if source.bounds is None:
        return True
    low, high = scale.bounds
    return source.bounds[1] > 255 and low == 0 and high > 255 and source.values.max() <= high
