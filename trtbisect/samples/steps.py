"""Run a model that has a state or a cache for some steps, as its caller would."""

from collections.abc import Iterator

from trtbisect.core.options import Kind
from trtbisect.samples.maker import Maker, Tried
from trtbisect.samples.probe import Trace
from trtbisect.samples.profiles import Point
from trtbisect.samples.roles import CARRIED, DATA
from trtbisect.samples.sizes import Axis, new_tokens, past_length, resized

_FEWEST_STEPS, _MOST_STEPS, _SECONDS = 3, 256, 0.25


def step_count(step: Trace) -> int:
    """How often a recurrent state is fed back, by what one step costs."""
    return min(max(int(_SECONDS / step.work.seconds), _FEWEST_STEPS), _MOST_STEPS)


def token_inputs(maker: Maker) -> list[str]:
    """Those that hold one step's tokens, as opposed to what a decoder attends to."""
    tokens = maker.named(Kind.IDS) or maker.named(Kind.FEATURES)[:1]
    return [*tokens, *maker.named(Kind.POSITIONS)]


def decoding(maker: Maker, point: Point) -> Point:
    """The same shapes, for one new token."""
    axes = {place: kind for place, kind in maker.axes.items() if place[0] in token_inputs(maker)}
    return with_total(maker, resized(point, axes, {Axis.LENGTH: 1}))


def with_total(maker: Maker, point: Point) -> Point:
    """With masks that cover the cache and the new tokens."""
    total = past_length(maker.inputs, maker.roles, point) + new_tokens(maker.roles, point)
    return resized(point, maker.axes, {Axis.TOTAL: total})


def steps_from(maker: Maker, step: Tried) -> Iterator[Tried]:
    """Ends when the graph cannot take its own state."""
    cached = bool(maker.named(Kind.CACHE))
    # What a decoder attends to stays as it is, while a stream brings new data.
    context = maker.named(*DATA) if cached and maker.named(Kind.IDS) else []
    while True:
        carried = {}
        for name in maker.named(*CARRIED):
            made = step.trace.results.get(maker.roles[name].output or "")
            # A merged decoder returns nothing in place of a cache that has not changed.
            carried[name] = made if made is not None and made.size else step.feeds[name]
        point = with_total(maker, {**step.point, **{n: a.shape for n, a in carried.items()}})
        if any(
            size != declared
            for name, array in carried.items()
            for size, declared in zip(array.shape, maker.inputs[name].shape or (), strict=False)
            if isinstance(declared, int)
        ):
            return
        # The switch of a merged decoder has the value that makes it read the cache.
        choices = maker.combinations if cached and step.settings is maker.usual else [step.settings]
        kept = carried | {name: step.feeds[name] for name in context}
        shapes = [decoding(maker, point), point] if cached else [point]
        tries = (maker.attempt(maker.feeds(shape) | kept, choices) for shape in shapes)
        if (following := next(filter(None, tries), None)) is None:
            return
        yield (step := following)
