"""Move a sample's padding to the left, as a batch for text generation has it."""

import numpy as np

from trtbisect.core.arrays import Arrays
from trtbisect.core.options import Kind
from trtbisect.samples.maker import Maker


def padded_on_the_left(feeds: Arrays, maker: Maker) -> Arrays:
    """The inputs that change, whose real tokens keep their positions. Lengths rule it out."""
    changed: Arrays = {}
    moving = maker.named(Kind.IDS, Kind.POSITIONS, Kind.FEATURES)
    for name in maker.named(Kind.MASK) if not maker.named(Kind.LENGTHS) else ():
        real = feeds[name] == maker.roles[name].values[0]
        if real.ndim != 2 or real.all() or not real[:, 0].all():
            continue
        order = np.argsort(real, axis=1, kind="stable")
        for other in (name, *moving):
            if feeds[other].shape[:2] == real.shape and other not in changed:
                changed[other] = feeds[other][np.arange(len(real))[:, np.newaxis], order]
    return changed
