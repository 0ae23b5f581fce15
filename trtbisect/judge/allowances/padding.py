"""Padding: positions that callers discard only have to stay finite.

A mask's name and shape could mislead, so the reference is run once with other tokens in the
padded places. A tensor has padded positions if those change, and the real ones do not.
"""

import re
from collections.abc import Callable

import numpy as np

from trtbisect.core.arrays import Array, Arrays, relative_error
from trtbisect.runtime.kernels import KernelError
from trtbisect.samples.inputs import Inputs, InputSpec

NAME = "padding"

# Far above fp32's own rounding, and far below the effect of another token.
_UNCHANGED = 1e-4


class Padding:
    def __init__(self, inputs: Inputs, run: Callable[[Arrays], Arrays]) -> None:
        self._inputs = inputs
        self._run = run
        self._padded_by: dict[str, set[str] | None] = {
            name: None
            for name, spec in inputs.items()
            if "mask" in name.lower() and len(spec.shape or ()) == 2
        }

    def places(self, feeds: Arrays, results: Arrays) -> Arrays:
        """For each result that has padding in this sample: batch by tokens, true where it is."""
        places: Arrays = {}
        for mask, known in self._padded_by.items():
            # torch's key_padding_mask marks the padding, and every other mask the tokens.
            pads = (feeds[mask] != 0) == ("pad" in mask.lower())
            fitting = {name for name, array in results.items() if array.shape[:2] == pads.shape}
            partly = np.flatnonzero(pads.any(1) & ~pads.all(1))
            if fitting and partly.size and (np.diff(pads, axis=1).sum(1) <= 2).all():
                if known is None:
                    some = {name: results[name] for name in fitting}
                    known = self._padded_by[mask] = self._probe(mask, pads, partly[0], feeds, some)
                places |= {name: places.get(name, True) & pads for name in known & fitting}
        return places

    def _probe(self, mask: str, pads: Array, row: int, feeds: Arrays, results: Arrays) -> set[str]:
        changed, padded = dict(feeds), pads[row]
        for name, spec in self._inputs.items():
            alike = feeds[name].shape[:2] == pads.shape and _same_axis(spec, self._inputs[mask])
            if alike and name not in self._padded_by:
                changed[name] = feeds[name].copy()
                changed[name][row, padded] = feeds[name][row, padded.argmin()]
        alone = all(s.batch_axis == 0 and not s.fixed_batch for s in self._inputs.values())
        try:
            got = self._run({n: a[row : row + 1] for n, a in changed.items()} if alone else changed)
        except KernelError:
            return set()

        def moves(name: str, where: Array) -> bool:
            ours, theirs = got[name][0 if alone else row], results[name][row]
            sides = (side[where].astype(np.float32) for side in (ours, theirs))
            return ours.shape != theirs.shape or relative_error(*sides) > _UNCHANGED

        return {name for name in results if moves(name, padded) and not moves(name, ~padded)}


def _same_axis(spec: InputSpec, mask: InputSpec) -> bool:
    """An encoder's tokens and a decoder's may be equally many by chance."""
    symbols = {
        item.shape[1] for item in (spec, mask) if item.shape and isinstance(item.shape[1], str)
    }
    sides = (re.findall("encoder|decoder|src|tgt", item.name.lower()) for item in (spec, mask))
    return len(symbols) < 2 and next(sides) == next(sides)
