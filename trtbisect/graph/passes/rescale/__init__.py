"""Scale tensors by powers of two: the same bits in fp32, and in range in fp16."""

from trtbisect.graph.passes.rescale.changes import Changes
from trtbisect.graph.passes.rescale.needs import Range, Ranges
from trtbisect.graph.passes.rescale.rewrite import rescaled
from trtbisect.graph.passes.rescale.solve import solve

__all__ = ["Changes", "Range", "Ranges", "rescaled", "solve"]
