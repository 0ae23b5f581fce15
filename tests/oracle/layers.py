"""What each of TensorRT's layers computes, in torch, as its operator reference describes it."""

import ctypes
import math

import numpy as np
import torch
from torch.nn import functional

DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}
LAYERS = {}
"""By layer type, a function of the layer and its inputs."""


class NotExecuted(Exception):
    """The oracle lacks something, so the case says nothing either way."""


def layer_type(*names):
    return lambda function: LAYERS.update(dict.fromkeys(names, function)) or function


def _weights(weights, like=None):
    """None if there are none. For a type that numpy lacks, the bindings give no array."""
    if isinstance(weights, np.ndarray):
        values = torch.tensor(weights)
    elif weights.dtype.name in DTYPES:
        # pybind11 keeps the C++ struct's address after the object's header: type, values, count.
        struct = ctypes.c_void_p.from_address(id(weights) + object.__basicsize__).value
        _, address, count = (ctypes.c_int64 * 3).from_address(struct)
        assert count == weights.size
        data = np.frombuffer(ctypes.string_at(address, weights.nbytes), np.uint8)
        values = torch.tensor(data).view(DTYPES[weights.dtype.name]) if count else torch.empty(0)
    else:
        raise NotExecuted(f"the type {weights.dtype.name}")
    if like is None:
        return values
    return values.to(like.dtype) if values.numel() else None


def _given(tensor, attribute):
    """Sizes come from an optional input, or else from the layer."""
    return list(attribute()) if tensor is None else tensor.tolist()


def _axes(mask, x):
    return [axis for axis in range(x.dim()) if mask >> axis & 1]


def _along(values, axis, x):
    return values.reshape([-1 if other == axis % x.dim() else 1 for other in range(x.dim())])


@layer_type("CONSTANT")
def _constant(layer):
    shape = tuple(layer.shape)
    return _weights(layer.weights).reshape(shape) if math.prod(shape) else torch.empty(shape)


@layer_type("IDENTITY", "CAST", "CONDITIONAL_INPUT")
def _same(layer, x):
    return x


@layer_type("SHAPE")
def _shape(layer, x):
    return torch.tensor(x.shape, dtype=torch.int64)


_UNARY = {"RECIP": "reciprocal", "NOT": "logical_not"}
_BINARY = {
    **{"SUM": "add", "PROD": "mul", "MAX": "maximum", "MIN": "minimum", "EQUAL": "eq"},
    **{"FLOOR_DIV": "floor_divide", "AND": "logical_and", "OR": "logical_or", "XOR": "logical_xor"},
}
_ACTIVATIONS = {
    "RELU": lambda x, a, b: x.relu(),
    "SIGMOID": lambda x, a, b: x.sigmoid(),
    "TANH": lambda x, a, b: x.tanh(),
    "LEAKY_RELU": lambda x, a, b: functional.leaky_relu(x, a),
    "ELU": lambda x, a, b: functional.elu(x, a),
    "SELU": lambda x, a, b: b * functional.elu(x, a),
    "SOFTSIGN": lambda x, a, b: functional.softsign(x),
    "SOFTPLUS": lambda x, a, b: a * functional.softplus(b * x),
    "CLIP": lambda x, a, b: x.float().clamp(a, b),
    "HARD_SIGMOID": lambda x, a, b: (a * x + b).clamp(0, 1),
    "SCALED_TANH": lambda x, a, b: a * (b * x).tanh(),
    "THRESHOLDED_RELU": lambda x, a, b: x.where(x > a, 0),
    "GELU_ERF": lambda x, a, b: functional.gelu(x),
    "GELU_TANH": lambda x, a, b: functional.gelu(x, approximate="tanh"),
}


@layer_type("UNARY")
def _unary(layer, x):
    return getattr(torch, _UNARY.get(layer.op.name, layer.op.name.lower()))(x)


@layer_type("ELEMENTWISE")
def _elementwise(layer, x, y):
    if layer.op.name == "DIV" and not x.is_floating_point():
        return torch.div(x, y, rounding_mode="trunc")
    return getattr(torch, _BINARY.get(layer.op.name, layer.op.name.lower()))(x, y)


@layer_type("ACTIVATION")
def _activation(layer, x):
    return _ACTIVATIONS[layer.type.name](x, layer.alpha, layer.beta)


@layer_type("PARAMETRIC_RELU")
def _parametric_relu(layer, x, slope):
    return x.where(x >= 0, x * slope)


@layer_type("SELECT")
def _select(layer, condition, x, y):
    return torch.where(condition, x, y)


@layer_type("SCALE")
def _scale(layer, x):
    steps = ((torch.mul, layer.scale), (torch.add, layer.shift), (torch.pow, layer.power))
    for step, weights in steps:
        if (values := _weights(weights, x)) is not None:
            whole = layer.mode.name == "ELEMENTWISE"
            axis = layer.channel_axis
            x = step(x, values.reshape(x.shape[axis:]) if whole else _along(values, axis, x))
    return x


@layer_type("REDUCE")
def _reduce(layer, x):
    axes = _axes(layer.axes, x)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    rest = [size for axis, size in enumerate(x.shape) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = x.movedim(axes, list(range(-len(axes), 0))).reshape(*rest, count)
    name = layer.op.name
    if name in ("MAX", "MIN") and not count:
        result = torch.full(rest, math.inf if name == "MIN" else -math.inf)
    elif name == "AVG" and not x.is_floating_point():
        result = rows.double().mean(-1)
    else:
        functions = {"MAX": "amax", "MIN": "amin", "AVG": "mean"}
        result = getattr(rows, functions.get(name, name.lower()))(-1)
    return result.reshape(kept if layer.keep_dims else rest)


@layer_type("CUMULATIVE")
def _cumulative(layer, x, axis):
    x = x.movedim(int(axis), -1)
    totals = (x.flip(-1) if layer.reverse else x).cumsum(-1)
    if layer.exclusive:
        totals = functional.pad(totals, (1, -1))
    return (totals.flip(-1) if layer.reverse else totals).movedim(-1, int(axis))


@layer_type("SOFTMAX")
def _softmax(layer, x):
    return x.softmax(*_axes(layer.axes, x))


@layer_type("NORMALIZATION")
def _normalization(layer, x, scale, bias):
    if layer.num_groups > 1:
        normal = functional.group_norm(x, layer.num_groups, eps=layer.epsilon)
        scale, bias = (t.repeat_interleave(x.shape[1] // t.shape[1], 1) for t in (scale, bias))
    else:
        axes = _axes(layer.axes, x)
        last = list(range(-len(axes), 0))
        moved = x.movedim(axes, last)
        normal = functional.layer_norm(moved, moved.shape[-len(axes) :], eps=layer.epsilon)
        normal = normal.movedim(last, axes)
    return normal * scale + bias


@layer_type("LRN")
def _lrn(layer, x):
    return functional.local_response_norm(x, layer.window_size, layer.alpha, layer.beta, layer.k)


def _operand(x, use, missing_axis):
    return x.mT if use == "TRANSPOSE" else x.unsqueeze(missing_axis) if use == "VECTOR" else x


@layer_type("MATRIX_MULTIPLY")
def _matrix_multiply(layer, x, y):
    x, y = _operand(x, layer.op0.name, -2), _operand(y, layer.op1.name, -1)
    vectors = [axis for axis, op in ((-2, layer.op0), (-1, layer.op1)) if op.name == "VECTOR"]
    return (x @ y).squeeze(vectors)


@layer_type("EINSUM")
def _einsum(layer, *operands):
    return torch.einsum(layer.equation, *operands)


@layer_type("ATTENTION_OUTPUT")
def _attention(layer, query, key, value, mask):
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT
    if (corner := layer.attention.causal_kind.name) != "NONE":
        rows, columns = scores.shape[-2:]
        mask = torch.ones(rows, columns).tril(0 if corner == "UPPER_LEFT" else columns - rows) > 0
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    return scores.softmax(-1) @ value


@layer_type("ROTARY_EMBEDDING")
def _rotary_embedding(layer, x, cos, sin, positions=None):
    cos, sin = ((t if positions is None else t[positions.long()]).unsqueeze(1) for t in (cos, sin))
    width = layer.rotary_embedding_dim or x.shape[-1]
    pair_axis, pairs = (-1, (-1, 2)) if layer.interleaved else (-2, (2, -1))
    a, b = x[..., :width].unflatten(-1, pairs).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
    return torch.cat([turned, x[..., width:]], -1)


def _paddings(layer, sizes, spans, strides):
    """Before and after, on each spatial axis."""
    if not layer.padding_mode.name.startswith("SAME"):
        return list(zip(layer.pre_padding, layer.post_padding, strict=True))
    totals = [
        max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    return _halves(layer, totals)


def _halves(layer, totals):
    order = 1 if layer.padding_mode.name == "SAME_UPPER" else -1
    return [(total // 2, total - total // 2)[::order] for total in totals]


def _padded(x, paddings, value=0.0):
    return functional.pad(x, [size for pair in paddings[::-1] for size in pair], value=value)


def _spans(layer):
    return [(k - 1) * d + 1 for k, d in zip(layer.kernel_size_nd, layer.dilation_nd, strict=True)]


@layer_type("CONVOLUTION")
def _convolution(layer, x, kernel=None, bias=None):
    window, strides = tuple(layer.kernel_size_nd), tuple(layer.stride_nd)
    kernel = _weights(layer.kernel, x) if kernel is None else kernel
    return getattr(functional, f"conv{len(window)}d")(
        _padded(x, _paddings(layer, x.shape[2:], _spans(layer), strides)),
        kernel.reshape(layer.num_output_maps, -1, *window),
        _weights(layer.bias, x) if bias is None else bias.flatten(),
        strides,
        dilation=tuple(layer.dilation_nd),
        groups=layer.num_groups,
    )


@layer_type("DECONVOLUTION")
def _deconvolution(layer, x, kernel=None, bias=None):
    window, strides = tuple(layer.kernel_size_nd), tuple(layer.stride_nd)
    kernel = _weights(layer.kernel, x) if kernel is None else kernel
    whole = getattr(functional, f"conv_transpose{len(window)}d")(
        x,
        kernel.reshape(x.shape[1], -1, *window),
        stride=strides,
        dilation=tuple(layer.dilation_nd),
        groups=layer.num_groups,
    )
    if layer.padding_mode.name.startswith("SAME"):
        cuts = _halves(layer, [a - b for a, b in zip(_spans(layer), strides, strict=True)])
    else:
        cuts = zip(layer.pre_padding, layer.post_padding, strict=True)
    result = _padded(whole, [(-before, -after) for before, after in cuts])
    bias = _weights(layer.bias, x) if bias is None else bias
    return result if bias is None else result + _along(bias, 1, x)


@layer_type("POOLING")
def _pooling(layer, x):
    window, strides = tuple(layer.window_size_nd), tuple(layer.stride_nd)
    paddings = _paddings(layer, x.shape[-len(window) :], window, strides)
    settings = {"stride": strides, "ceil_mode": layer.padding_mode.name == "EXPLICIT_ROUND_UP"}
    if layer.type.name == "MAX":
        pool = getattr(functional, f"max_pool{len(window)}d")
        return pool(_padded(x, paddings, -math.inf), window, **settings)
    pool = getattr(functional, f"avg_pool{len(window)}d")
    counted = _padded(torch.ones_like(x), paddings, not layer.average_count_excludes_padding)
    return pool(_padded(x, paddings), window, **settings) / pool(counted, window, **settings)


@layer_type("PADDING")
def _padding(layer, x):
    return _padded(x, list(zip(layer.pre_padding_nd, layer.post_padding_nd, strict=True)))


@layer_type("SHUFFLE")
def _shuffle(layer, x, shape=None):
    x = x.permute([layer.first_transpose[axis] for axis in range(x.dim())])
    if shape is not None or layer.reshape_dims is not None:
        sizes = _given(shape, lambda: layer.reshape_dims)
        copies = layer.zero_is_placeholder
        x = x.reshape([x.shape[i] if copies and not size else size for i, size in enumerate(sizes)])
    return x.permute([layer.second_transpose[axis] for axis in range(x.dim())])


@layer_type("SQUEEZE")
def _squeeze(layer, x, axes=None):
    return x.squeeze() if axes is None else x.squeeze(axes.flatten().tolist())


@layer_type("UNSQUEEZE")
def _unsqueeze(layer, x, axes):
    for axis in sorted((axes.flatten() % (x.dim() + axes.numel())).tolist()):
        x = x.unsqueeze(axis)
    return x


@layer_type("CONCATENATION")
def _concatenation(layer, *parts):
    return torch.cat(parts, layer.axis)


@layer_type("SLICE")
def _slice(layer, x, start=None, size=None, stride=None, fill=None, axes=None):
    starts = _given(start, lambda: layer.start)
    sizes = _given(size, lambda: layer.shape)
    strides = _given(stride, lambda: layer.stride)
    named = axes is not None or (layer.axes is not None and len(layer.axes) > 0)
    axes = _given(axes, lambda: layer.axes) if named else range(x.dim())
    for axis, first, count, step in zip(axes, starts, sizes, strides, strict=True):
        index, length = first + step * torch.arange(count), x.shape[axis]
        if layer.mode.name == "WRAP":
            index = index % length
        elif layer.mode.name == "REFLECT":
            period = max(2 * length - 2, 1)
            index = torch.minimum(index % period, period - index % period)
        elif layer.mode.name == "CLAMP":
            index = index.clamp(0, length - 1)
        elif layer.mode.name == "FILL":
            shape = [1 if other == axis % x.dim() else n for other, n in enumerate(x.shape)]
            x = torch.cat([x, x.new_full(shape, 0 if fill is None else fill.item())], axis)
            index = index.where((index >= 0) & (index < length), length)
        x = x.index_select(axis, index)
    return x


def _positive(index, size):
    return index.long().where(index >= 0, index.long() + size)


@layer_type("GATHER")
def _gather(layer, x, index):
    batch = layer.num_elementwise_dims
    if layer.mode.name == "ELEMENT":
        return x.gather(layer.axis, _positive(index, x.shape[layer.axis]))
    if layer.mode.name == "ND":
        rank = index.dim() - 1
        leading = [
            _along(torch.arange(x.shape[a]), a, torch.empty([0] * rank)) for a in range(batch)
        ]
        return x[(*leading, *index.long().unbind(-1))]
    if batch:
        raise NotExecuted("a Gather with elementwise dimensions")
    return x[(*[slice(None)] * layer.axis, index.long())]


@layer_type("SCATTER")
def _scatter(layer, x, index, updates):
    if layer.mode.name == "ELEMENT":
        return x.scatter(layer.axis, _positive(index, x.shape[layer.axis]), updates)
    return x.index_put(index.long().unbind(-1), updates)


@layer_type("KV_CACHE_UPDATE")
def _kv_cache_update(layer, cache, update, starts):
    steps = _along(starts.long(), 0, cache) + _along(torch.arange(update.shape[2]), 2, cache)
    return cache.scatter(2, steps.expand(update.shape), update)


@layer_type("ONE_HOT")
def _one_hot(layer, index, values, depth):
    hot = _positive(index, int(depth)).unsqueeze(-1) == torch.arange(int(depth))
    return values[hot.long()].movedim(-1, layer.axis)


@layer_type("TOPK")
def _top_k(layer, x, k=None):
    [axis] = _axes(layer.axes, x)
    order = x.sort(dim=axis, descending=layer.op.name == "MAX", stable=True)
    return tuple(part.narrow(axis, 0, layer.k if k is None else int(k)) for part in order)


@layer_type("NMS")
def _nms(layer, boxes, scores, most, overlap=0.0, threshold=0.0):
    first, second = boxes.split(2, -1)
    if layer.bounding_box_format.name == "CENTER_SIZES":
        first, second = first - second / 2, first + second / 2
    low, high = first.minimum(second), first.maximum(second)
    sides = high[:, None].minimum(high[:, :, None]) - low[:, None].maximum(low[:, :, None])
    shared, areas = sides.clamp(min=0).prod(-1), (high - low).prod(-1)
    clashes = shared / (areas[:, None] + areas[:, :, None] - shared) > overlap
    rows = []
    for image, label in np.ndindex(scores.shape[0], scores.shape[2]):
        kept, column = [], scores[image, :, label]
        for box in column.argsort(descending=True, stable=True).tolist():
            if len(kept) < most and column[box] > threshold and not clashes[image, box, kept].any():
                kept.append(box)
        rows += [(image, label, box) for box in kept]
    return torch.tensor(rows).reshape(-1, 3), torch.tensor(len(rows))


@layer_type("REVERSE_SEQUENCE")
def _reverse_sequence(layer, x, lengths):
    steps = _along(torch.arange(x.shape[layer.sequence_axis]), layer.sequence_axis, x)
    lengths = _along(lengths.long(), layer.batch_axis, x)
    index = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(layer.sequence_axis, index.expand(x.shape))


@layer_type("FILL")
def _fill(layer, shape=None, start=None, steps=None):
    if layer.operation.name != "LINSPACE":
        raise NotExecuted("random numbers")
    sizes = _given(shape, lambda: layer.shape)
    start = torch.tensor(layer.alpha) if start is None else start
    steps = torch.tensor([layer.beta]) if steps is None else steps
    result = start.expand(sizes)
    for axis, step in enumerate(steps):
        result = result + _along(torch.arange(sizes[axis]) * step, axis, result)
    return result


_NEAREST = {
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "HALF_UP": lambda at: (at + 0.5).floor(),
    "HALF_DOWN": lambda at: (at - 0.5).ceil(),
}


@layer_type("RESIZE")
def _resize(layer, x, shape=None):
    if shape is None and len(layer.scales):
        sizes = [int(size * scale) for size, scale in zip(x.shape, layer.scales, strict=True)]
    else:
        sizes = _given(shape, lambda: layer.shape)
    for axis, (old, new) in enumerate(zip(x.shape, sizes, strict=True)):
        if old != new:
            x = _resized(layer, x.movedim(axis, -1), old, new).movedim(-1, axis)
    return x


def _resized(layer, x, old, new):
    steps = torch.arange(new, dtype=torch.float64)
    at = {
        "ALIGN_CORNERS": steps * (old - 1) / max(new - 1, 1),
        "ASYMMETRIC": steps * old / new,
        "HALF_PIXEL": (steps + 0.5) * old / new - 0.5,
    }[layer.coordinate_transformation.name]
    if new == 1 and layer.selector_for_single_pixel.name == "UPPER":
        at = steps
    if layer.resize_mode.name == "NEAREST":
        return x[..., _NEAREST[layer.nearest_rounding.name](at).long().clamp(0, old - 1)]
    cubic = layer.resize_mode.name == "CUBIC"
    taps = at.floor()[:, None] + (torch.arange(-1, 3) if cubic else torch.arange(2))
    d, a = (taps - at[:, None]).abs(), layer.cubic_coeff
    near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    weights = near.where(d <= 1, far) if cubic else 1 - d
    if layer.exclude_outside:
        weights = weights * ((taps >= 0) & (taps < old))
        weights = weights / weights.sum(1, keepdim=True)
    return (x[..., taps.long().clamp(0, old - 1)] * weights.to(x.dtype)).sum(-1)


@layer_type("GRID_SAMPLE")
def _grid_sample(layer, x, grid):
    modes = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}
    edges = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}
    mode, edge = modes[layer.interpolation_mode.name], edges[layer.sample_mode.name]
    return functional.grid_sample(x, grid, mode, edge, layer.align_corners)


def _spread(layer, factor, x):
    """A scale or zero point for the tensor, for each index of an axis, or for each block."""
    if factor.numel() == 1:
        return factor.reshape(())
    if factor.dim() < x.dim():
        return _along(factor, layer.axis, x)
    for axis, size in enumerate(x.shape):
        factor = factor.repeat_interleave(-(-size // factor.shape[axis]), axis).narrow(
            axis, 0, size
        )
    return factor


@layer_type("QUANTIZE")
def _quantize(layer, x, scale, zero=None):
    kind = DTYPES.get(layer.get_output(0).dtype.name, torch.float32)
    steps = x.float() / _spread(layer, scale, x)
    if kind.is_floating_point:
        return steps.clamp(torch.finfo(kind).min, torch.finfo(kind).max)
    steps = steps.round() + (0 if zero is None else _spread(layer, zero, x))
    return steps.clamp(torch.iinfo(kind).min, torch.iinfo(kind).max)


@layer_type("DEQUANTIZE")
def _dequantize(layer, x, scale, zero=None):
    return (x.float() - (0 if zero is None else _spread(layer, zero, x))) * _spread(layer, scale, x)
