"""Networks, the parser and the builder."""

import os
import pickle

from . import world
from .names import BuilderFlag, DataType, DeviceType, ILogger, LayerType, exists, only
from .names import NetworkDefinitionCreationFlag as CreationFlag
from .world import VERSION, Refusal

MAGIC = b"ftrt"
_NARROW = ("HALF", "BF16")
_FLOATS = ("FLOAT", *_NARROW)
_CONSTRAINTS = {"OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS", "STRICT_TYPES"}


class ITensor:
    __slots__ = ("dtype", "is_shape_tensor", "name", "shape")

    def __init__(self, name, dtype, shape, is_shape_tensor):
        self.name, self.dtype, self.shape = name, DataType[dtype], tuple(shape)
        self.is_shape_tensor = is_shape_tensor


class ILayer:
    __slots__ = ("_entry", "_inputs", "_outputs", "_precision", "_types", "name", "type")

    def __init__(self, entry, tensors):
        self._entry, self.name, self.type = entry, entry["name"], LayerType[entry["type"]]
        self._inputs = [tensors.get(name) for name in entry["inputs"]]
        self._outputs = [tensors[name] for name in entry["outputs"]]
        self._precision, self._types = None, {}

    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    precision_is_set = only(gone=(11,))(property(lambda self: self._precision is not None))

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    def _set_precision(self, dtype):
        self._precision = DataType[dtype.name]

    precision = only(gone=(11,))(
        property(lambda self: self._precision or DataType.FLOAT, _set_precision)
    )

    @only(gone=(11,))
    def set_output_type(self, index, dtype):
        self._types[index] = dtype

    def _floats(self, tensors):
        return [tensor for tensor in tensors if tensor and tensor.dtype.name in _FLOATS]

    def _check(self, strong):
        if not self._precision and not self._types:
            return
        if strong:
            raise Refusal(f"{self.name}: a strongly typed network takes no layer precisions")
        if any(t.is_shape_tensor for t in self._floats(self._inputs + self._outputs)[:1]):
            raise Refusal(f"{self.name}: cannot set the precision of a shape computation")
        integers = not self._floats(self._inputs or self._outputs) or self.type.name == "SHAPE"
        if self._precision and integers:
            raise Refusal(f"{self.name}: cannot use precision Float with weights of type Int32")
        if any(not self._floats([self._outputs[index]]) for index in self._types):
            raise Refusal(f"{self.name}: cannot give an integer output the type Float")

    def _is_loose(self):
        """Whether a weakly typed builder is free to use 16 bits for it."""
        computes = self._floats(self._inputs or self._outputs) and self.type.name != "SHAPE"
        results = [i for i, tensor in enumerate(self._outputs) if self._floats([tensor])]
        return bool(computes and not self._precision) or not set(results) <= set(self._types)


class INetworkDefinition:
    def __init__(self, flags):
        self._flags = flags
        self._strong = exists((11,)) or (exists((9,)) and bool(flags & 2))
        self._layers, self._inputs = [], []
        self._parsed = self._path = None

    num_layers = property(lambda self: len(self._layers))
    num_inputs = property(lambda self: len(self._inputs))

    def get_layer(self, index):
        return self._layers[index]

    def get_input(self, index):
        return self._inputs[index]

    def __iter__(self):
        return iter(self._layers)


class OnnxParser:
    def __init__(self, network, logger):
        if not isinstance(network, INetworkDefinition):
            raise TypeError("incompatible constructor arguments")
        self._network, self._errors = network, []

    num_errors = property(lambda self: len(self._errors))

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, model):
        network = self._network
        try:
            if VERSION < (10,) and not network._flags & 1:
                raise Refusal("In node -1: This parser needs a network with an explicit batch")
            settings = {"strong": network._strong, "has_plugin": bool(world.plugins)}
            parsed = world.ask("parse", path=os.path.abspath(model), version=VERSION, **settings)
        except Refusal as refusal:
            self._errors.append(str(refusal))
            return False
        sizes = set(parsed["shape_tensors"])
        tensors = {n: ITensor(n, *kind, n in sizes) for n, kind in parsed["tensors"].items()}
        network._layers = [ILayer(entry, tensors) for entry in parsed["layers"]]
        network._inputs = [tensors[name] for name in parsed["inputs"]]
        network._parsed, network._path = parsed, model
        return True


class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        self._shapes[input] = [list(min), list(opt), list(max)]

    def __bool__(self):
        return all(a <= b <= c for bounds in self._shapes.values() for a, b, c in zip(*bounds))


class ITimingCache:
    def __init__(self, data):
        self._data = bytes(data)

    def serialize(self):
        return memoryview(self._data)

    def combine(self, input_cache, ignore_mismatch):
        return True


class IBuilderConfig:
    __slots__ = ("_cache", "_flags", "_profiles", "_workspace")
    DLA_core, default_device_type = -1, DeviceType.GPU

    def __init__(self):
        self._flags, self._profiles, self._cache = {"TF32"}, [], None
        self._workspace = None if exists((8, 4)) else 0

    num_optimization_profiles = property(lambda self: len(self._profiles))

    def set_flag(self, flag):
        self._flags.add(BuilderFlag(flag).name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def get_flag(self, flag):
        return flag.name in self._flags

    def _set_workspace(self, size):
        if not isinstance(size, int):
            raise TypeError("incompatible function arguments")
        self._workspace = size

    max_workspace_size = only(gone=(10,))(property(lambda self: self._workspace, _set_workspace))

    @only((8, 4))
    def set_memory_pool_limit(self, pool, pool_size):
        self._set_workspace(pool_size)

    def add_optimization_profile(self, profile):
        if not profile:
            return -1
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return True

    def get_timing_cache(self):
        return self._cache


class Builder:
    def __init__(self, logger):
        self._logger = logger
        if not world.SETTINGS["gpu"]:
            logger.log(ILogger.ERROR, "CUDA initialization failure with error: 35")
            raise TypeError("pybind11::init(): factory function returned nullptr")

    def create_network(self, flags=0):
        return INetworkDefinition(flags) if flags < 1 << len(CreationFlag) else None

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        try:
            engine = _engine(network, config)
        except Refusal as refusal:
            return self._logger.log(ILogger.ERROR, str(refusal))
        if config._cache:
            config._cache._data = b"timings"
        return memoryview(MAGIC + pickle.dumps(engine, protocol=4))


def _engine(network, config):
    parsed, flags = network._parsed, config._flags
    if parsed is None:
        raise Refusal("Network must have at least one output")
    precision = next((name.lower() for name in ("FP16", "BF16") if name in flags), None)
    if network._strong and (precision or flags & {"INT8", *_CONSTRAINTS}):
        raise Refusal("Precision flags cannot be set on a strongly typed network")
    if not (network._strong or precision) and any(
        k[0] in _NARROW for k in parsed["tensors"].values()
    ):
        raise Refusal(
            "fp16 precision has been set for a layer, but is not configured in the builder"
        )
    quantized = any(layer.type.name.endswith("QUANTIZE") for layer in network)
    if quantized and not (network._strong or "INT8" in flags):
        raise Refusal("Int8 precision has been set for a layer, but int8 is not configured")
    if "INT8" in flags and not quantized:
        raise Refusal("Calibration failure occurred with no scaling factors detected")
    if config._workspace == 0:
        raise Refusal("Could not find any implementation: try a larger workspace")
    _check_profiles(network._inputs, config._profiles)
    for layer in network:
        layer._check(network._strong)

    # A node's own layers count, with float results or inputs. Casts only change types.
    main = [
        layer
        for layer in network
        if layer._entry["role"] == "main" and layer.type.name not in ("CAST", "IDENTITY", "SHAPE")
        if layer._floats(layer._inputs + layer._outputs)
    ]
    loose = {
        (layer._entry["node"], layer._entry["role"])
        for layer in network
        if precision and (layer._is_loose() or not flags & _CONSTRAINTS)
    }
    low = [
        layer.name
        for layer in main
        if (layer.name, "main") in loose
        or (
            network._strong
            and any(t and t.dtype.name in _NARROW for t in layer._inputs + layer._outputs)
        )
    ]
    world.record(
        "build",
        strong=network._strong,
        low=low,
        pinned=sorted({layer.name for layer in main} - set(low)),
        marked=parsed["marked"],
        flags=sorted(flags),
        profiles=config._profiles,
        workspace=config._workspace,
        cached=bool(config._cache and config._cache._data),
        model=network._path,
    )
    world.meet_trouble("BuildTrouble", low)
    return {
        **{key: parsed[key] for key in ("data", "inputs", "outputs", "marked", "set_by_data")},
        "tensors": {name: parsed["tensors"][name] for name in parsed["inputs"] + parsed["outputs"]},
        "shape_tensors": parsed["shape_tensors"],
        "version": VERSION,
        "strong": network._strong,
        "precision": precision,
        "loose": sorted(loose),
        "low": low,
        "profiles": config._profiles or [{}],
        "needs_plugin": b"StandInSoftsign" in parsed["data"],
    }


def _check_profiles(inputs, profiles):
    if not profiles and any(-1 in tensor.shape for tensor in inputs):
        raise Refusal("Network has dynamic inputs, but no optimization profile has been defined.")
    for index, profile in enumerate(profiles):
        for tensor in inputs:
            if -1 in tensor.shape and tensor.name not in profile:
                raise Refusal(f"Input {tensor.name} is missing dimensions in profile {index}.")
            for shape in profile.get(tensor.name, ()):
                fits = all(size in (-1, given) for size, given in zip(tensor.shape, shape))
                if len(shape) != len(tensor.shape) or not fits:
                    raise Refusal(
                        f"Dimension mismatch for tensor {tensor.name} and profile {index}."
                    )
