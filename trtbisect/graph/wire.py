"""Parse a model file while leaving its large weights where they are.

Parsing a whole file holds it in memory two or three times over. So the file's protobuf framing is
followed down to each large `raw_data` field, and that field is swapped for an external-data entry
that points back into the file. Everything else is left to protobuf.
"""

import mmap
from pathlib import Path

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

OWN_FILE = "\0"
"""The location of a weight that lies in the model file itself. No real path has this name."""

_LARGE_FROM_BYTES = 1 << 16
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_WAYS_TO_TENSORS: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto},
    GraphProto: {
        GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto,
        GraphProto.NODE_FIELD_NUMBER: NodeProto,
    },
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {
        AttributeProto.T_FIELD_NUMBER: TensorProto,
        AttributeProto.G_FIELD_NUMBER: GraphProto,
    },
    TensorProto: {TensorProto.RAW_DATA_FIELD_NUMBER: bytes},
}


def parse_lazily(path: Path) -> ModelProto:
    """Raises ValueError, IndexError or protobuf's DecodeError if the file is no ModelProto."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return ModelProto.FromString(_without_weights(data, 0, len(data), ModelProto))


def nested_graphs(top: GraphProto) -> list[GraphProto]:
    """The graph, and every graph within it."""
    graphs = [top]
    for graph in graphs:
        graphs.extend(a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return graphs


def field_header(number: int, length: int) -> bytes:
    """The length is padded to five bytes, so that a header can be written before it is known."""
    length_bytes = ((length >> 7 * place) & 0x7F | (place < 4) << 7 for place in range(5))
    return bytes([number << 3 | _DELIMITED, *length_bytes])


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[position + place] & 0x7F) << 7 * place
        if data[position + place] < 0x80:
            return value, position + place + 1
    raise ValueError("not a varint")


def _without_weights(data: mmap.mmap, start: int, end: int, kind: type) -> bytes:
    parts, position, copied = [], start, start
    while position < end:
        field_start = position
        tag, position = _varint(data, position)
        number, wire_type = tag >> 3, tag & 7
        if wire_type in (_FIXED_64, _FIXED_32):
            position += 8 if wire_type == _FIXED_64 else 4
            continue
        if wire_type not in (_VARINT, _DELIMITED):
            raise ValueError("not a field")
        value, payload = _varint(data, position)
        position = payload + value * (wire_type == _DELIMITED)
        inner = _WAYS_TO_TENSORS[kind].get(number)
        if inner and position - payload >= _LARGE_FROM_BYTES and position <= end:
            parts.append(data[copied:field_start])
            copied = position
            if inner is bytes:
                parts.append(_reference(payload, value))
            else:
                message = _without_weights(data, payload, position, inner)
                parts += [field_header(number, len(message)), message]
    if position != end:
        raise ValueError("a field runs past its message")
    return b"".join([*parts, data[copied:end]])


def _reference(offset: int, length: int) -> bytes:
    # No data_location: a later field of the original could overwrite it.
    tensor = TensorProto()
    for key, value in {"location": OWN_FILE, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()
