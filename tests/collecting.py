"""The samples that model.onnx gets, with no verdict on them."""

from pathlib import Path

import numpy as np

from trtbisect import Options
from trtbisect.reference.prepared import PreparedModel
from trtbisect.samples.collect import Collector
from trtbisect.samples.profiles import resolve_profiles
from trtbisect.system.store import ArrayStore


def collector(**settings):
    options = Options(**settings)
    model = PreparedModel.load(Path("model.onnx"), options.precision)
    profiles, points = resolve_profiles(model.inputs, options.shape_bounds, options.shapes)
    parts = (model.flow, model.analysed, model.inputs, model.half_inputs)
    return Collector(*parts, profiles, points, ArrayStore(Path()), options)


def sample_set(**settings):
    source = collector(**settings)
    return source.supplied(source.given()) if source.options.has_samples else source.generated()


def feeds_for(**settings):
    samples = sample_set(**settings).samples
    return [{name: np.array(array) for name, array in s.load().items()} for s in samples]


def rows_of(name, **settings):
    return [row for feeds in feeds_for(**settings) for row in feeds[name]]
