"""Enumerations and loggers."""

import enum
import sys

from .world import VERSION

_ALWAYS, _NEVER = (0,), (99,)


def exists(first=_ALWAYS, gone=_NEVER):
    return first <= VERSION < gone


def only(first=_ALWAYS, gone=_NEVER):
    """For a method or property that other releases lack."""

    def missing(*_):
        raise AttributeError("not in this release of TensorRT")

    return lambda member: member if exists(first, gone) else property(missing, missing)


class _Enum(enum.Enum):
    """As with pybind11, int() works but arithmetic does not."""

    def __int__(self):
        return self.value


def _enum(name, *always, **spans):
    names = [*always, *(member for member, span in spans.items() if exists(*span))]
    return _Enum(name, names, start=0)


DataType = _enum(
    "DataType", "FLOAT", "HALF", "INT8", "INT32", "BOOL", UINT8=[(8, 5)], BF16=[(9,)], INT64=[(9,)]
)
BuilderFlag = _enum(
    "BuilderFlag",
    "TF32",
    FP16=[_ALWAYS, (11,)],
    INT8=[_ALWAYS, (11,)],
    BF16=[(9,), (11,)],
    STRICT_TYPES=[_ALWAYS, (10,)],
    OBEY_PRECISION_CONSTRAINTS=[(8, 2), (11,)],
    PREFER_PRECISION_CONSTRAINTS=[(8, 2), (11,)],
)
NetworkDefinitionCreationFlag = _enum(
    "NetworkDefinitionCreationFlag", EXPLICIT_BATCH=[_ALWAYS, (11,)], STRONGLY_TYPED=[(9,)]
)
LayerType = _enum(
    "LayerType",
    "CONSTANT",
    "SHUFFLE",
    "ELEMENTWISE",
    "IDENTITY",
    "SHAPE",
    "QUANTIZE",
    "DEQUANTIZE",
    CAST=[(8, 6)],
)
DeviceType = _enum("DeviceType", "GPU", "DLA")
TensorFormat = _enum("TensorFormat", "LINEAR", "CHW16", "HWC")
if exists((8, 4)):
    MemoryPoolType = _enum("MemoryPoolType", "WORKSPACE")
if exists((8, 5)):
    TensorIOMode = _enum("TensorIOMode", "NONE", "INPUT", "OUTPUT")


class ILogger:
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = range(5)


class Logger(ILogger):
    def __init__(self, min_severity=ILogger.WARNING):
        self.min_severity = min_severity

    def log(self, severity, msg):
        if severity <= self.min_severity:
            print(f"[01/02/2024-03:04:05] [TRT] [{'FEWIV'[severity]}] {msg}", file=sys.stderr)
