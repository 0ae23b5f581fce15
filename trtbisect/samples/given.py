"""The user's own samples, from wherever the options say."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trtbisect.core.errors import InputError
from trtbisect.core.limits import MAX_SAMPLES
from trtbisect.core.options import Options
from trtbisect.samples.conform import conform
from trtbisect.samples.files import Given, read_source
from trtbisect.samples.inputs import Inputs
from trtbisect.samples.loader import run_loader
from trtbisect.samples.sample import Sample
from trtbisect.system.store import ArrayStore


def read_given(options: Options, inputs: Inputs) -> Iterator[Given]:
    if options.inputs is not None:
        yield from read_source(options.inputs, inputs)
    if options.data_loader_script is not None:
        yield from run_loader(str(options.data_loader_script), inputs)


def keep_given(
    given: Iterable[Given], inputs: Inputs, half_inputs: Mapping[str, Any], store: ArrayStore
) -> list[Sample]:
    kept: list[Sample] = []
    for label, arrays in given:
        if len(kept) == MAX_SAMPLES:
            raise InputError(f"There are more than {MAX_SAMPLES:,} samples. Pass fewer.")
        kept.append(Sample.keep(label, conform(label, arrays, inputs, half_inputs), inputs, store))
    if not kept:
        raise InputError("The inputs hold no sample. Supply at least one.")
    return kept
