"""Samples that nobody supplied: the hardest ordinary inputs that the graph accepts."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from trtbisect.core.arrays import Arrays, size_of
from trtbisect.core.errors import listed
from trtbisect.core.options import Kind
from trtbisect.samples.branches import reach
from trtbisect.samples.climb import climb
from trtbisect.samples.conventions import Draw, by_statistics, open_groups, plausible
from trtbisect.samples.flags import trtexec_shapes
from trtbisect.samples.generate import LATE_TURN, Generator
from trtbisect.samples.inputs import batch_size
from trtbisect.samples.left_padding import padded_on_the_left
from trtbisect.samples.maker import Maker, Tried
from trtbisect.samples.probe import Trace
from trtbisect.samples.profiles import Point, Profile
from trtbisect.samples.roles import CARRIED, Role
from trtbisect.samples.sample import Alternative, Episode, Sample, SampleSet
from trtbisect.samples.scales import Scale, hull
from trtbisect.samples.shaping import Shaping
from trtbisect.samples.sizes import Axis, guesses, past_length, resized
from trtbisect.samples.spans import Spans
from trtbisect.samples.steps import step_count, steps_from, with_total

# However costly a model is, it gets this many rows. Others get what these counted seconds buy.
_FEWEST_ROWS, _SECONDS = 6, 0.4
_CHEAP_FROM = 64
# A shorter sequence has no room for padding or for rare tokens.
_ROOMY = 8


class Inventor:
    """`goal` is the magnitude from which a tensor draws a pin."""

    def __init__(
        self,
        shaping: Shaping,
        new_maker: Callable[[Mapping[str, Role]], Maker],
        roles: Mapping[str, Role],
        seed: int,
        goal: float,
    ) -> None:
        self._shaping = shaping
        self._new_maker = new_maker
        self._maker = new_maker(roles)
        self._seed = seed
        self._goal = goal
        self._kept: list[tuple[str, Tried]] = []
        self._notes: dict[str, str] = {}
        self._episode: Episode | None = None

    def invent(self, guess_a_range: bool) -> SampleSet:
        given = self._shaping.points
        points = sorted(
            (self._shaping.likeliest(point, self._maker) for point in given or [{}]),
            key=lambda pair: (not self._is_roomy(pair[0]), size_of(pair[0])),
        )
        first, usual = points[0]
        usual = usual or self._maker.attempt(self._maker.plain(first), self._maker.combinations)
        if usual is None:
            # The reference run will say what is wrong.
            feeds = [self._maker.plain(point) for point, _ in points]
            return self._result([self._sample(n, "", f) for n, f in enumerate(feeds, 1)], None, [])
        self._maker.usual = usual.settings
        self._read_statistics(usual)
        if self._maker.named(Kind.POSITIONS):
            # Some decoders cut their table of angles to the length of the sequence.
            late = self._maker.probe.run(self._maker.feeds(usual.point, LATE_TURN))
            self._maker.generator.late_positions = late is not None
        steps = self._steps(usual)

        shapes = list(_distinct(point for point, _ in points))
        turn, batch = self._ends(usual) if guess_a_range and not given else (0, 0)
        self._fill(shapes, usual, turn, batch)
        self._kept += steps
        self._every_setting(usual)
        reached = {name for _, tried in self._kept for name in tried.trace.nodes}
        self._keep("for a branch", *reach(self._maker, usual, reached, self._other_sizes()))
        if nearest := climb(self._maker, [tried for _, tried in self._kept], self._goal):
            self._keep("moved towards the limit", replace(nearest, extreme=True))

        self._kept.sort(key=lambda kept: size_of(kept[1].point))
        samples = [
            self._sample(n, why, t.feeds, t.extreme) for n, (why, t) in enumerate(self._kept, 1)
        ]
        # A decoder spends its time on single tokens.
        opt = steps[0][1].point if steps and self._maker.named(Kind.CACHE) else usual.point
        result = self._result(samples, None if given else opt, list(self._alternatives(usual)))
        return replace(result, widest=self._widest(usual))

    def _keep(self, why: str, *found: Tried) -> None:
        for tried in found:
            tried.trace.results = {}
            self._kept.append((why, tried))

    def _result(
        self, samples: list[Sample], usual: Point | None, alternatives: list[Alternative]
    ) -> SampleSet:
        inputs, seen = self._maker.inputs, [sample.shapes for sample in samples]
        return SampleSet(
            samples,
            len(samples),
            generated=True,
            roles=self._maker.roles,
            notes=tuple(self._notes.values()),
            profile=Profile.spanning(seen, usual, inputs) if usual else None,
            guessed_sizes=True,
            alternatives=alternatives,
            episode=self._episode,
        )

    def _sample(self, number: int, why: str, feeds: Arrays, extreme: bool = False) -> Sample:
        inputs = self._maker.inputs
        shown = {n: a.shape for n, a in feeds.items() if self._maker.roles[n].kind not in CARRIED}
        shown |= {name: feeds[name].shape for name in self._maker.named(*CARRIED)[:1]}
        details = ", ".join(filter(None, (trtexec_shapes(shown), why)))
        label = f"generated sample {number} ({details})"
        return replace(Sample.keep(label, feeds, inputs, self._shaping.store), extreme=extreme)

    def _is_roomy(self, point: Point) -> bool:
        axes = self._maker.axes
        return all(point[n][a] >= _ROOMY for n, a in axes if axes[n, a] in (Axis.LENGTH, Axis.SIDE))

    def _affordable(self, tried: Tried) -> int:
        """How many runs of that size the budget buys."""
        return int(_SECONDS / tried.trace.work.seconds)

    def _draw(self, point: Point) -> Draw:
        maker = self._maker

        def draw(scales: Mapping[str, Scale], number: int) -> Arrays:
            generator = Generator(maker.inputs, maker.roles, self._seed + number, plain=False)
            rows = batch_size(maker.inputs, point) or 1
            features = maker.roles[next(iter(scales))].kind is Kind.FEATURES
            # Odd turns of features are bell-shaped, and so have no offset of their own.
            turn = 5 if features else number * rows
            drawn = generator.feeds(point, turn, scales, mixed=not features)
            fixed = maker.named(Kind.CACHE, Kind.SETTING)
            feeds = maker.feeds(point) | {n: a for n, a in drawn.items() if n not in fixed}
            return maker.set(feeds, {})

        return draw

    def _read_statistics(self, usual: Tried) -> None:
        roles = dict(self._maker.roles)
        for names in open_groups(self._maker):
            if scale := by_statistics(self._maker, names, self._draw(usual.point), usual.trace):
                roles |= {
                    n: replace(roles[n], scales=(scale,), scale_told_by="graph") for n in names
                }
                self._maker = self._new_maker(roles)
                self._maker.usual = usual.settings

    def _steps(self, usual: Tried) -> list[tuple[str, Tried]]:
        """Feeds the state back, and keeps the second step, the last, and the one that peaks."""
        maker = self._maker
        if not (carried := maker.named(*CARRIED)):
            return []
        cached = bool(maker.named(Kind.CACHE))
        point = usual.point
        if past_length(maker.inputs, maker.roles, point) > 1:
            point = with_total(maker, resized(point, maker.axes, {Axis.PAST: 0}))
        first = maker.attempt(maker.feeds(point), maker.combinations) or usual
        count = 2 if cached else step_count(first.trace)
        steps = list(itertools.islice(steps_from(maker, first), count))
        if not steps:
            self._notes["state"] = (
                f"The model cannot take its own outputs as {listed(carried, 3)}, so no step was "
                "run on a state that it had left. Pass --inputs, or another --role."
            )
            return []
        if cached:
            maker.memory = steps[0]
        else:
            outputs = {name: maker.roles[name].output or "" for name in carried}
            run = [self._sample(n, "a step", s.feeds) for n, s in enumerate([first, *steps], 1)]
            self._episode = Episode(run, outputs)
        peaking = max(steps, key=lambda step: max(step.trace.peaks.values(), default=0))
        return [
            (f"step {number}", step)
            for number, step in enumerate(steps, 2)
            if step in (steps[0], steps[-1], peaking) and self._shaping.allows(step.point)
        ]

    def _ends(self, usual: Tried) -> tuple[int, int]:
        """Keeps both ends of a guessed range. Returns the next turn, and a batch size for more."""
        maker = self._maker
        # A search runs the hard rows again and again, which a costly model does best one by one.
        # Pictures seldom need a search, so they still share the largest batch.
        mixed = self._affordable(usual) > _CHEAP_FROM or bool(maker.named(Kind.IMAGE))
        maker.mixes_rows = mixed
        spans = Spans(maker, usual, set(Axis))
        largest = spans.largest()
        self._keep("", *(replace(end, extreme=not mixed) for end in largest))
        self._keep("", *(replace(end, extreme=True) for end in [spans.smallest()] if end))
        maker.mixes_rows = True
        if not largest or largest[0].plain:
            return 0, 0
        batch = batch_size(maker.inputs, largest[0].point) or 1
        if mixed and batch == 1:
            return self._add(largest[0].point, 1), 0
        return (batch, batch) if mixed else (1, 0)

    def _fill(self, points: Sequence[Point], usual: Tried, turn: int, batch: int) -> None:
        """Every shape, the largest filled to its end, and each content that can be afforded."""
        largest, *others = sorted(points, key=size_of, reverse=True)
        turn = self._add(largest, turn)
        if turn == 1 and others:
            turn = self._add(largest, 1)  # The largest sums, at the largest shape.
        for point in others:
            if self._is_roomy(point):
                turn = self._add(point, turn)
            else:
                self._add(point, 0)
        wanted = min(self._maker.generator.turns, max(self._affordable(usual), _FEWEST_ROWS))
        batched = resized(usual.point, self._maker.axes, {Axis.BATCH: batch})
        while turn < wanted:
            turn = self._add(batched if 0 < batch <= wanted + 1 - turn else usual.point, turn)

    def _add(self, point: Point, turn: int) -> int:
        """Keeps the rows from `turn` on that fp32 can take, and returns the next turn."""
        maker = self._maker
        rows = batch_size(maker.inputs, point) or 1
        feeds = maker.feeds(point, turn)
        extreme = all(map(maker.generator.is_extreme, range(turn, turn + rows)))
        trace = maker.probe.run(feeds)
        if trace and trace.finite:
            self._keep("", Tried(feeds, maker.settings_at(point), trace, extreme))
            return turn + rows
        if trace:
            # Silence and negative values were our idea. The model may never meet them.
            self._notes["not finite"] = (
                f"On generated silence, padding or negative values {trace.first_non_finite!r} "
                "gives NaN or infinity even in fp32, so those were left out. Guard it if real "
                "inputs can be so."
            )
        is_new = all(point != tried.point for _, tried in self._kept)
        if is_new:
            # If even this fails, the reference run will say why.
            plain = maker.plain(point)
            tried = maker.attempt(plain, maker.combinations) or Tried(plain, maker.usual, Trace())
            self._keep("", tried)
        return turn + rows

    def _other_sizes(self) -> Iterator[Point]:
        maker = self._maker
        if not self._shaping.points:
            yield from self._shaping.with_room(guesses({}, maker.inputs, maker.roles, maker.flow))

    def _every_setting(self, usual: Tried) -> None:
        """A value that fails at the usual shape may suit another, as a lower rate does."""
        maker = self._maker
        points = [usual.point, *(tried.point for _, tried in self._kept)]
        for settings in maker.combinations:
            if any(tried.settings == settings for _, tried in self._kept):
                continue
            why = ", ".join(f"{n} = {v:g}" for n, v in settings.items() if v != maker.usual[n])
            shapes = itertools.chain(_distinct(points), self._other_sizes())
            tries = (maker.attempt(maker.feeds(point), [settings]) for point in shapes)
            if (first := next(filter(None, tries), None)) is None:
                continue
            rows = batch_size(maker.inputs, first.point) or 1
            share = self._affordable(first) // len(maker.combinations)
            turns = range(rows, min(maker.generator.turns, max(share * rows, 2)), rows)
            self._keep(why, first)
            for turn in turns:
                if tried := maker.attempt(maker.feeds(first.point, turn), [settings]):
                    self._keep(
                        why, replace(tried, extreme=rows == 1 and maker.generator.is_extreme(turn))
                    )

    def _widest(self, usual: Tried) -> Alternative | None:
        maker = self._maker
        scales = {
            name: max(role.scales, key=lambda scale: scale.peak)
            for name, role in maker.roles.items()
            if role.scales and role.scale_told_by in (None, "flag")
            if maker.inputs[name].dtype.kind == "f"
        }
        if not scales:
            return None
        rows = range(2 if self._affordable(usual) > _FEWEST_ROWS else 1)
        samples = [self._sample(0, "", self._draw(usual.point)(scales, row)) for row in rows]
        return Alternative("", samples, list(scales), hull(scales.values()))

    def _alternatives(self, usual: Tried) -> Iterator[Alternative]:
        maker, number = self._maker, itertools.count(len(self._kept) + 1)
        rows = 4 if self._affordable(usual) > 2 * _FEWEST_ROWS else 2
        rows = max(rows // (batch_size(maker.inputs, usual.point) or 1), 1)
        for names in open_groups(maker):
            for found in plausible(maker, names, self._draw(usual.point), rows):
                label = f"values in {found.scale}"
                likely = found.same_results and maker.roles[names[0]].kind is not Kind.FEATURES
                samples = [
                    self._sample(next(number), label, tried.feeds, True) for tried in found.tried
                ]
                yield Alternative(label, samples, names, found.scale.bounds, likely)
        tokens = maker.named(Kind.MASK, Kind.IDS)
        padded = maker.generator.padded(usual.point)
        feeds = maker.feeds(usual.point, 1) | {name: padded[name] for name in tokens}
        if (moved := padded_on_the_left(feeds, maker)) and (tried := maker.attempt(feeds | moved)):
            label = "padding on the left"
            sample = self._sample(next(number), label, tried.feeds, extreme=True)
            yield Alternative(label, [sample], maker.named(Kind.MASK), likely=True)


def _distinct(points: Iterable[Point]) -> Iterable[Point]:
    return {trtexec_shapes(point): point for point in points}.values()
