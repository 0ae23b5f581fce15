"""What each TensorRT does, read from data/tensorrt.json."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trtbisect.core.label import Label
from trtbisect.platforms.tables import Version, dotted, table, version

Row = Mapping[str, Any]


class Effect(Label):
    """What follows from a row of the importers' table."""

    FP32 = "fp32"
    """Wrong or refused in 16 bits, so it is written in fp32."""
    FORM = "form"
    """Wrong or refused in 16 bits, so it is written as other operators."""
    ATTRIBUTE = "attribute"
    """Misread in any precision, so an attribute is spelled another way."""
    STEPS = "steps"
    """Split into layers, each of which rounds."""
    DOUBT = "doubt"
    """One layer, whose inner values may or may not be wide."""


@dataclass(frozen=True)
class TensorRT:
    version: Version

    def __str__(self) -> str:
        return f"TensorRT{'-RTX' * self.is_rtx} {self.number}"

    @property
    def number(self) -> str:
        return dotted(self.version)

    @property
    def is_rtx(self) -> bool:
        """TensorRT-RTX counts from 1, and has the interface of TensorRT 11."""
        return self.version < (4,)

    def since(self, *first: int) -> bool:
        return self.is_rtx or self.version >= first

    def covered_by(self, row: Row) -> bool:
        if self.is_rtx:
            return bool(row.get("rtx", "until" not in row))
        own = (*self.version, 0)  # 11 is 11.0.
        ended = "until" in row and own >= version(row["until"])
        return own >= version(row.get("from", "0")) and not ended

    def has(self, feature: str) -> bool:
        return self.covered_by(table("tensorrt")["features"][feature])

    def usual_typing(self, asked: str) -> str:
        """How pins are applied, given the value of --typing."""
        if asked != "auto":
            return asked
        return "strong" if self.has("strong_typing_preferred") else "weak"


def first_with(feature: str) -> Version:
    return version(table("tensorrt")["features"][feature]["from"])


@dataclass(frozen=True)
class Behaviour:
    """The worst of what these releases do. With none, the worst over all that are supported."""

    releases: tuple[TensorRT, ...] = ()
    weak: bool = False
    """Every build is weakly typed, so the parser only ever sees the fp32 model."""

    @classmethod
    def of(cls, release: Version | None, typing: str) -> "Behaviour":
        return ANY_TENSORRT.including(release, typing) if release else cls(weak=typing == "weak")

    def including(self, release: Version, typing: str) -> "Behaviour":
        weak = TensorRT(release).usual_typing(typing) == "weak"
        others_weak = self.weak or not self.releases
        return Behaviour((*self.releases, TensorRT(release)), weak and others_weak)

    @property
    def may_be_weak(self) -> bool:
        """Plain fp16 is a weakly typed build wherever there is such a thing."""
        return not self.releases or any(item.has("weak_typing") for item in self.releases)

    def rows(self, effect: Effect, op: str) -> list[Row]:
        return [
            row
            for row in _importers().get((effect, op), ())
            if not self.releases or any(item.covered_by(row) for item in self.releases)
        ]


ANY_TENSORRT = Behaviour()


@functools.cache
def _importers() -> dict[tuple[Effect, str], list[Row]]:
    rows: dict[tuple[Effect, str], list[Row]] = {}
    for row in table("tensorrt")["importers"]:
        for op in row["ops"]:
            rows.setdefault((Effect(row["effect"]), op), []).append(row)
    return rows
