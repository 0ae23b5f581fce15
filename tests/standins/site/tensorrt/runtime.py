"""Engines and execution contexts."""

import ctypes
import pickle

from . import names, world
from .builder import MAGIC
from .names import DataType, ILogger, TensorFormat, only
from .world import VERSION, Refusal

_ITEM_SIZES = {"FLOAT": 4, "INT32": 4, "INT64": 8, "HALF": 2, "BF16": 2}


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        data = bytes(serialized_engine)
        plan = pickle.loads(data[len(MAGIC) :]) if data.startswith(MAGIC) else None
        if plan is None or plan["version"] != VERSION:
            return self._logger.log(ILogger.ERROR, "Serialization (Version tag does not match)")
        if plan["needs_plugin"] and not world.plugins:
            return self._logger.log(ILogger.ERROR, "getPluginCreator could not find plugin")
        return ICudaEngine(plan, self._logger)


class ICudaEngine:
    def __init__(self, plan, logger):
        self._plan, self._logger = plan, logger
        self._names = plan["inputs"] + plan["outputs"]
        self.num_optimization_profiles = len(plan["profiles"])

    num_io_tensors = only((8, 5))(property(lambda self: len(self._names)))
    num_bindings = only(gone=(10,))(
        property(lambda self: len(self._names) * self.num_optimization_profiles)
    )

    def _name(self, index):
        return self._names[index]

    def _dtype(self, name):
        return DataType[self._plan["tensors"][name][0]]

    def _shape(self, name):
        return tuple(self._plan["tensors"][name][1])

    get_tensor_name = only((8, 5))(_name)
    get_tensor_dtype = only((8, 5))(_dtype)
    get_tensor_shape = only((8, 5))(_shape)
    get_binding_name = only(gone=(10,))(_name)
    get_binding_dtype = only(gone=(10,))(lambda self, index: self._dtype(self._names[index]))
    get_tensor_format = only((8, 5))(lambda self, name, profile_index=0: TensorFormat.LINEAR)
    is_shape_inference_io = only((8, 5))(lambda self, name: name in self._plan["shape_tensors"])

    @only((8, 5))
    def get_tensor_mode(self, name):
        return names.TensorIOMode["INPUT" if name in self._plan["inputs"] else "OUTPUT"]

    @only((8, 5))
    def get_tensor_profile_shape(self, name, profile_index):
        return self._plan["profiles"][profile_index][name]

    def create_execution_context(self):
        return IExecutionContext(self)

    def _size(self, name, shape):
        size = _ITEM_SIZES.get(self._dtype(name).name, 1)
        for length in shape:
            size *= length
        return size

    def _known_shape(self, name, shape):
        """What a context tells of a tensor, even after a run."""
        unknown = self._plan["set_by_data"].get(name, ())
        return tuple(-1 if axis in unknown else size for axis, size in enumerate(shape))

    def _accepts(self, profile, name, shape):
        low, _, high = self._plan["profiles"][profile].get(name) or [self._shape(name)] * 3
        if len(shape) == len(low) and all(a <= b <= c for a, b, c in zip(low, shape, high)):
            return True
        message = f"Set dimension {list(shape)} for {name} does not satisfy the profile"
        return self._logger.log(ILogger.ERROR, message) or False

    def _compute(self, profile, feeds):
        """Arrays are (shape, bytes)."""
        plan = self._plan
        world.record("run", profile=profile, shapes={name: feeds[name][0] for name in feeds})
        world.meet_trouble("RunTrouble", plan["low"])
        batch = next((feeds[name][0][0] for name in plan["inputs"] if feeds[name][0]), None)
        dynamic = any(low != high for low, _, high in plan["profiles"][profile].values())
        broken = {
            fault["node"]: fault.get("nan", False)
            for fault in world.faults("Wrong", "Flaky")
            if fault["in_fp32"] or fault["node"] in plan["low"]
            if fault.get("batch") in (None, batch) and (dynamic or not fault.get("dynamic_only"))
            if not (plan["marked"] and fault.get("hides_when_marked"))
            if "every" not in fault or world.runs_so_far() % fault["every"] == 0
        }
        return world.ask("compute", engine=plan, feeds=feeds, broken=broken)


class IExecutionContext:
    def __init__(self, engine):
        self.engine = engine
        self.active_optimization_profile = 0
        self._shapes, self._addresses, self._allocators = {}, {}, {}

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self.active_optimization_profile, self._shapes = profile_index, {}
        return profile_index < self.engine.num_optimization_profiles

    def get_tensor_shape(self, name):
        return self._shapes.get(name, self.engine.get_tensor_shape(name))

    def set_input_shape(self, name, shape):
        self._shapes[name] = tuple(shape)
        return self.engine._accepts(self.active_optimization_profile, name, shape)

    def get_tensor_address(self, name):
        return self._addresses.get(name, 0)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return True

    @only((8, 5))
    def execute_async_v3(self, stream_handle):
        engine, feeds = self.engine, {}
        for name in engine._plan["inputs"]:
            shape = self.get_tensor_shape(name)
            if not self._addresses.get(name):
                return engine._logger.log(ILogger.ERROR, f"No address is set for {name}") or False
            feeds[name] = shape, ctypes.string_at(self._addresses[name], engine._size(name, shape))
        try:
            outputs = engine._compute(self.active_optimization_profile, feeds)
        except Refusal as refusal:
            return engine._logger.log(ILogger.ERROR, str(refusal)) or False
        for name, (shape, data) in outputs.items():
            allocator = self._allocators[name]
            ctypes.memmove(allocator.reallocate_output(name, 0, len(data) or 1, 1), data, len(data))
            allocator.notify_shape(name, shape)
        return True
