"""Find the error that matters in a builder's log."""

import re

from trtbisect.backends.protocol import EngineFailure
from trtbisect.system.process import Finished

_ERROR = re.compile(r"(?:\[[E!]\]|\[TensorRT\] (?:INTERNAL )?ERROR:|(?=Cuda failure)) *(.*)")
_PREFIXES = re.compile(r"^(?:\[TRT\] |Error\[\d+\]: |[\w./]+\.cpp:\d+: |ERROR: )+")
# Having no driver is logged beside unrelated errors, and the parser dumps a node before its reason.
_NOISE = re.compile(r"cudaError 35|While parsing node|--- (Begin|End) node|^(input|output): ")
_ASIDES = re.compile(r" In \S+ at \S+\.cpp:\d+|\. To figure out what this means.*")
_NAMES_A_NODE = re.compile(r"In node -?\d+")


def first_error(log: str) -> str:
    # The parser gives a node's reason on the line after its place in the source.
    log = re.sub(r"(In function \w+:)\s*\n\s*", r"\1 ", log)
    found = (_ERROR.search(line) for line in log.splitlines())
    errors = [text for match in found if match and (text := _PREFIXES.sub("", match[1]).strip())]
    telling = [error for error in errors if not _NOISE.search(error)]
    of_a_node = [error for error in errors if _NAMES_A_NODE.search(error)]
    first = next(iter(of_a_node + telling + errors), "")
    return " ".join(_ASIDES.sub("", first).split())[:400].rstrip(".")


def reason(finished: Finished) -> str:
    """How a child ended and why, to follow its name in a message."""
    why = first_error(finished.log)
    if finished.code is None or finished.code > 128:
        return finished.ending + f" after: {why}" * bool(why)
    last_words = finished.last_words(finished.ending)
    return f"failed: {why or last_words[:400].rstrip('.')}"


def require(finished: Finished, what: str) -> Finished:
    if finished.code != 0:
        raise EngineFailure(f"{what} {reason(finished)}", finished.log)
    return finished
