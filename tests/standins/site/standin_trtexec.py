"""A stand-in for trtexec: the flags, quirks and log lines of the chosen release."""

import ctypes
import os
import re
import signal
import struct
import sys

import tensorrt as trt
from tensorrt import world
from tensorrt.names import exists
from tensorrt.world import VERSION, Refusal

_ALWAYS = (
    "onnx saveEngine loadEngine minShapes optShapes maxShapes shapes noTF32 timingCacheFile "
    "plugins loadInputs exportOutput iterations warmUp duration avgRuns help verbose"
)
# The first release with the flag, and the first without.
_FLAGS = {
    **dict.fromkeys(_ALWAYS.split(), ()),
    **dict.fromkeys(("workspace", "buildOnly"), ((0,), (10,))),
    **dict.fromkeys(("layerPrecisions", "layerOutputTypes"), ((8, 4), (11,))),
    **dict.fromkeys(("skipInference", "staticPlugins", "dumpRawBindingsToFile"), ((8, 6),)),
    **dict.fromkeys(("stronglyTyped", "profile", "useProfile"), ((9,),)),
    **dict.fromkeys(("fp16", "int8"), ((0,), (11,))),
    "bf16": ((9,), (11,)),
    "precisionConstraints": ((8, 2), (11,)),
    "memPoolSize": ((8, 4),),
    "includeDataTransfers": ((11,),),
}
_REPEATABLE = {"plugins", "staticPlugins", "profile"}
_SHAPE_FLAGS = ("minShapes", "optShapes", "maxShapes")
_CODES = dict(zip(("FLOAT", "HALF", "INT32", "INT64", "BOOL", "UINT8", "INT8"), "feiq?Bb"))


def say(text, level="I"):
    stream = sys.stdout if level == "I" else sys.stderr
    print(f"[01/02/2024-03:04:05] [{level}] {text}", file=stream, flush=True)


class Log(trt.ILogger):
    def log(self, severity, msg):
        say(f"Error[4]: {msg}", "E")


def read_flags(arguments):
    pairs = [tuple(argument[2:].partition("=")[::2]) for argument in arguments]
    names = [name for name, _ in pairs]
    for name in names:
        repeatable = name in _REPEATABLE or (name in _SHAPE_FLAGS and "profile" in names)
        twice = names.count(name) > 1 and not repeatable
        if name not in _FLAGS or not exists(*_FLAGS[name]) or twice:
            raise Refusal(f"Unknown option: --{name}")
    return pairs


def named(text):
    return dict(entry.rsplit(":", 1) for entry in text.split(",") if entry)


def shapes(text):
    return {name: tuple(map(int, sizes.split("x"))) for name, sizes in named(text).items()}


def build(pairs):
    flags = dict(pairs)
    builder = trt.Builder(Log())
    strong = "stronglyTyped" in flags
    network = builder.create_network(0 if exists((11,)) else 1 + 2 * strong)
    parser = trt.OnnxParser(network, Log())
    if not parser.parse_from_file(flags["onnx"]):
        say("[TRT] ModelImporter.cpp:773: While parsing node number 0", "E")
        raise Refusal(f"[TRT] ModelImporter.cpp:779: ERROR: {parser.get_error(0)}")
    config = builder.create_builder_config()
    for name in ("fp16", "bf16", "int8"):
        if name in flags and not strong:
            config.set_flag(trt.BuilderFlag[name.upper()])
    if "noTF32" in flags:
        config.clear_flag(trt.BuilderFlag.TF32)
    if flags.get("precisionConstraints") == "obey":
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    precisions, types = (named(flags.get(f, "")) for f in ("layerPrecisions", "layerOutputTypes"))
    for layer in network:
        if precisions.get(layer.name) == "fp32":
            layer.precision = trt.float32
        for index in range(layer.num_outputs if types.get(layer.name) == "fp32" else 0):
            layer.set_output_type(index, trt.float32)
    if "memPoolSize" in flags:
        size = float(named(flags["memPoolSize"])["workspace"])
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(size * 2**20))
    elif "workspace" in flags or not exists((8, 4)):
        config.max_workspace_size = int(flags.get("workspace", 16)) * 2**20
    columns = [[shapes(value) for name, value in pairs if name == flag] for flag in _SHAPE_FLAGS]
    for row in list(zip(*columns)) or [({}, {}, {})]:
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if -1 in tensor.shape:
                ones = tuple(map(abs, tensor.shape))
                profile.set_shape(tensor.name, *(point.get(tensor.name, ones) for point in row))
        config.add_optimization_profile(profile)
    cache = flags.get("timingCacheFile")
    if cache:
        known = read(cache) if os.path.exists(cache) else b""
        config.set_timing_cache(config.create_timing_cache(known), False)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise Refusal("Engine could not be created from network")
    if cache:
        write(cache, config.get_timing_cache().serialize())
    if "saveEngine" in flags:
        write(flags["saveEngine"], engine)
    return engine


def read_inputs(engine, flags, profile):
    plan, feeds = engine._plan, {}
    given = shapes(flags.get("shapes", ""))
    files = named(flags.get("loadInputs", ""))
    if profile >= engine.num_optimization_profiles:
        raise Refusal(f"Selected profile index {profile} exceeds the number of profiles")
    if not {*given, *files} <= set(engine._names):
        raise Refusal("Invalid tensor names found in --shapes or --loadInputs flag.")
    for name in plan["inputs"]:
        shape = engine._shape(name)
        if name in plan["shape_tensors"] or (-1 in shape and name not in given):
            say(f"Dynamic dimensions required for input: {name}, but no shapes were provided.", "W")
            shape = tuple(map(abs, shape))
        elif name in given and (-1 in shape or exists((8, 6))):
            shape = given[name]
        if not engine._accepts(profile, name, shape):
            raise Refusal("Could not set the shape")
        size = engine._size(name, shape)
        room = size or 1  # An empty tensor gets a dummy byte, which its file must fill.
        data = read(files[name]) if name in files else bytes(room)
        short = exists((8, 5)) and len(data) < room
        if short or (exists((10,)) and len(data) not in (room, 2 * room)):
            raise Refusal(f"Unexpected file size for input file: {files[name]}")
        feeds[name] = shape, data[:size].ljust(size, b"\0")
        start, end = ("Input", " is created.") if exists((8, 6)) else ("Created input", "")
        say(f"{start} binding for {name} with dimensions {'x'.join(map(str, shape))}{end}")
    return feeds


def infer(engine, flags):
    profile = int(flags.get("useProfile", 0))
    try:
        feeds = read_inputs(engine, flags, profile)
    except Refusal as refusal:
        say(refusal, "E")
        raise Refusal("Inference set up failed") from None
    outputs = engine._compute(profile, feeds)
    for name, (shape, _) in outputs.items():
        sizes = "x".join(map(str, engine._known_shape(name, shape)))
        if not exists((8, 6)):
            say(f"Created output binding for {name} with dimensions {sizes}")
        elif "-1" in sizes:
            say(f"Output binding for {name} is dynamic and will be created during execution.")
    # The more nodes are in 16 bits, the quicker.
    median = 1 + 1 / (1 + len(engine._plan["low"]))
    say(f"GPU Compute Time: min = 1 ms, max = 3 ms, mean = 2.5 ms, median = {median:g} ms, ")
    say("Total GPU Compute Time: 0.9 s")
    if "exportOutput" in flags:
        entries = [exported(engine, name, *output) for name, output in outputs.items()]
        write(flags["exportOutput"], b"[\n  " + b", ".join(entries) + b"]\n")
    if "dumpRawBindingsToFile" in flags:
        fetched = not exists((11,)) or "includeDataTransfers" in flags
        say("Dumping I/O Bindings to RAW Files:")
        for name, (shape, data) in [*feeds.items(), *outputs.items()]:
            side = "input" if name in feeds else "output"
            known = engine._known_shape(name, shape)
            data = data[: max(engine._size(name, known), 0)]
            dump(name, side, engine._dtype(name).name, known, data if fetched else bytes(len(data)))


def exported(engine, name, shape, data):
    dtype, known, remark = engine._dtype(name).name, engine._known_shape(name, shape), ""
    if -1 in known and exists((10, 4)):
        remark = f"Final shape is {'x'.join(map(str, shape))} reported by the output allocator.\n"
    elif known[-2:] == (-1, -1) and engine._size(name, known) > engine._size(name, ()):
        say("Assertion failure: curV >= 0", "E")
        world.die(signal.SIGABRT)
    else:
        data = data[: max(engine._size(name, known), 0)]
    if dtype == "BF16":
        dtype, data = "FLOAT", b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2))
    values = (value for (value,) in struct.iter_unpack(_CODES[dtype], data))
    words = (f"{v:g}".replace("nan", "-nan") if isinstance(v, float) else f"{v:d}" for v in values)
    as_characters = dtype == "UINT8" and not exists((10, 16))
    pieces = (bytes([byte]) for byte in data) if as_characters else map(str.encode, words)
    head = f'{{ "name" : "{name}"\n  , "dimensions" : "{"x".join(map(str, known))}"\n'
    return f'{head}  , "values" : [ {remark}'.encode() + b", ".join(pieces) + b" ]\n  }\n"


def dump(name, side, dtype, shape, data):
    dtype = {"FLOAT": "fp32", "HALF": "fp16"}.get(dtype, dtype.lower())
    sizes = ".".join(map(str, shape))
    file = re.sub(r"[^A-Za-z0-9._,-]", "_", f"{name}.{side}.{sizes}.{dtype}.raw")
    say(
        f"Writing file for {side} binding {name} (with datatype {dtype} and dimensions {sizes}) "
        f"to {file}"
    )
    if len(file) > 255:
        say('Assertion failure: f && "Cannot open file for write"', "E")
        world.die(signal.SIGABRT)
    write(file, data)


def read(path):
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        raise Refusal(f"Error opening file: {path}") from None


def write(path, data):
    with open(path, "wb") as file:
        file.write(data)


def main(arguments):
    major, minor, patch = VERSION
    number = major * (10000 if major >= 10 else 1000) + minor * 100 + patch
    banner = f"TensorRT.trtexec [TensorRT v{number}] # trtexec {' '.join(arguments)}"
    print(f"&&&& RUNNING {banner}", flush=True)
    try:
        pairs = read_flags(arguments)
        flags = dict(pairs)
        if not flags or "help" in flags:
            return 0
        if not world.SETTINGS["gpu"]:
            print("Cuda failure: CUDA driver version is insufficient", file=sys.stderr, flush=True)
            world.die(signal.SIGABRT)
        say("Selected Device: Stand-in GPU")
        for path in (value for name, value in pairs if name in ("plugins", "staticPlugins")):
            try:
                ctypes.CDLL(path)
            except OSError as error:
                say(f"Could not load plugin library: {path}, due to: {error}", "E")
        data = read(flags["loadEngine"]) if "loadEngine" in flags else build(pairs)
        if "buildOnly" not in flags and "skipInference" not in flags:
            engine = trt.Runtime(Log()).deserialize_cuda_engine(data)
            if engine is None:
                raise Refusal("Engine set up failed")
            usual = [("shapes", value) for name, value in pairs if name == "optShapes"]
            infer(engine, dict(usual[:1]) | flags)
    except Refusal as refusal:
        say(refusal, "E")
        print(f"&&&& FAILED {banner}")
        return 1
    print(f"&&&& PASSED {banner}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
