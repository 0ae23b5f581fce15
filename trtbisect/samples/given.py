"""The user's own samples, from wherever the options say."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from trtbisect.core.errors import InputError
from trtbisect.core.limits import MAX_SAMPLES
from trtbisect.core.options import Options
from trtbisect.samples.conform import conform
from trtbisect.samples.files import Given, read_source
from trtbisect.samples.inputs import Inputs
from trtbisect.samples.loader import run_loader
from trtbisect.samples.media import MediaFile
from trtbisect.samples.recordings import Fitter
from trtbisect.samples.sample import Sample
from trtbisect.system.store import ArrayStore


def read_given(
    options: Options, inputs: Inputs, new_fitter: Callable[[MediaFile], Fitter] | None = None
) -> Iterator[Given]:
    """`new_fitter` is given the first image or WAV file, if there is one."""
    sources = [] if options.inputs is None else [read_source(options.inputs, inputs)]
    if options.data_loader_script is not None:
        sources.append(run_loader(str(options.data_loader_script), inputs))
    fitter = None
    for label, item in itertools.chain(*sources):
        if isinstance(item, MediaFile):
            if fitter is None:
                fitter = (
                    new_fitter(item)
                    if new_fitter
                    else Fitter.without_a_graph(item, inputs, options)
                )
            yield from fitter.samples(label, item)
        else:
            yield label, item
    if options.preprocesses and fitter is None:
        raise InputError(
            "--preprocess, --mean, --std and --bgr are for image and WAV files, and arrays are "
            "taken as they are. Leave those flags out."
        )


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
