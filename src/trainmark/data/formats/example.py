"""Just enough protobuf to write a `tf.train.Example` around an image, and to find the image in one."""

from collections.abc import Iterator

IMAGE = "image"
FRAME_BYTES = 16
"""The bytes that a TFRecord file adds to each message: its length, and two checksums."""

_LENGTH_DELIMITED = 2


def framed_bytes(image_bytes: int) -> int:
    return sum(map(len, example_envelope(image_bytes))) + image_bytes + FRAME_BYTES


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, start: bytes, more_bytes: int = 0) -> bytes:
    """Encode the beginning of a protobuf field whose value is `start`, followed by `more_bytes` bytes."""
    return bytes([number << 3 | _LENGTH_DELIMITED]) + varint(len(start) + more_bytes) + start


def example_envelope(size: int) -> tuple[bytes, bytes]:
    """Return the bytes before and after the image in an Example with the features `image` and `size`."""
    after = field(1, field(1, b"size") + field(2, field(3, field(1, varint(size)))))
    feature = field(2, field(1, field(1, b"", size), size), size)
    return field(1, field(1, field(1, IMAGE.encode()) + feature, size), size + len(after)), after


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the fields of a message. All must be length-delimited, as in the outer layers of an Example."""
    position = 0
    while position < len(message):
        tag, length, shift = message[position], 0, 0
        while True:
            position += 1
            if tag & 7 != _LENGTH_DELIMITED or position >= len(message):
                raise ValueError("its records are not tf.train.Example messages; try reader.decode=false")
            length |= (message[position] & 127) << shift
            shift += 7
            if message[position] < 128:
                break
        position += 1 + length
        yield tag >> 3, message[position - length : position]


def image_of(example: memoryview) -> memoryview:
    """Return the first value of the feature `image`, or the largest feature if the record has no image."""
    largest = example[:0]
    for _, features in _fields(example):
        for _, entry in _fields(features):
            parts = dict(_fields(entry))
            for kind, values in _fields(parts.get(2, example[:0])):
                if kind == 1 and values and bytes(parts.get(1, b"")) == IMAGE.encode():
                    return next(_fields(values))[1]
                largest = max(largest, values, key=len)
    return largest
