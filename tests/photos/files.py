"""Files and colour profiles written from their specifications, without Pillow."""

import struct
import zlib

import numpy as np

from mlcls.photos import ReadPhoto

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
PIXELS[0, 0] = 255
GREY = PIXELS[..., 0]
# How a picture is stored under each EXIF orientation.
STORED = {
    1: lambda upright: upright,
    2: lambda upright: upright[:, ::-1],
    3: lambda upright: upright[::-1, ::-1],
    4: lambda upright: upright[::-1],
    5: lambda upright: upright.swapaxes(0, 1),
    6: lambda upright: np.rot90(upright),
    7: lambda upright: upright[::-1, ::-1].swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def assert_shows(photo, expected, tolerance=0, **options):
    actual = np.asarray(ReadPhoto(**options)(photo), int)
    assert actual.shape[:2] == expected.shape[:2]
    assert np.abs(np.atleast_3d(actual) - np.atleast_3d(expected)).max() <= tolerance


def deep(pixels, bits):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def packed_rows(values, bits):
    """Each row's samples at so many bits, the highest bit first."""
    rows = values.reshape(len(values), -1, 1) >> np.arange(bits)[::-1] & 1
    return [np.packbits(row.ravel()).tobytes() for row in rows]


def png(values, bits=16, size=None, **chunks):
    height, width, channels = np.atleast_3d(values).shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBBBB", *(size or (width, height)), bits, kind, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in packed_rows(values, bits)))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
        for name, body in {"IHDR": header, **chunks, "IDAT": data, "IEND": b""}.items()
        for named in [name.encode() + body]
    )


def tiff(values, tags=(), *, order="<", bits=None, planes=False, compressed=False):
    values = np.atleast_3d(values).astype(values.dtype.newbyteorder(order))
    height, width, channels = values.shape
    strips = [values[..., c].tobytes() for c in range(channels)] if planes else [values.tobytes()]
    if bits:
        strips = [b"".join(packed_rows(values, bits))]
    if compressed:
        strips = [zlib.compress(strip) for strip in strips]
    lengths = [len(strip) for strip in strips]
    entries = {
        256: width,
        257: height,
        258: [bits or 8 * values.itemsize] * channels,
        259: 8 if compressed else 1,
        262: 2 if channels > 2 else 1,
        273: 8 + np.cumsum([0, *lengths[:-1]]),
        277: channels,
        278: height,
        279: lengths,
        284: 1 + planes,
        339: {"u": 1, "i": 2, "f": 3}[values.dtype.kind],
        **({338: 2} if channels == 4 else {}),
        **dict(tags),
    }
    body, directory = b"".join(strips), struct.pack(order + "H", len(entries))
    for tag, value in sorted(entries.items()):
        field = np.array(value, order + "u2").tobytes()
        directory += struct.pack(order + "HHI", tag, 3, len(field) // 2)
        if len(field) > 4:
            body, field = body + field, struct.pack(order + "I", 8 + len(body))
        directory += field.ljust(4, b"\0")
    start = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(order + "I", 8 + len(body))
    return start + body + directory + bytes(4)


def pnm(values, maxval):
    header = f"P{5 if values.ndim == 2 else 6} {values.shape[1]} {len(values)} {maxval}\n"
    return header.encode() + values.astype(">u2").tobytes()


# The XYZ of each space's red, green and blue under D50, as columns.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
P3 = np.array([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]])


def srgb_levels(linear):
    linear = linear.clip(0, 1)
    return 255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)


def rgb_profile(primaries, gamma):
    tags = {}
    for name, column in zip("rgb", primaries.T, strict=True):
        tags |= {f"{name}XYZ": b"XYZ \0\0\0\0" + _fixed(column), f"{name}TRC": _curve(gamma)}
    return _profile(b"mntrRGB XYZ ", tags)


def grey_profile(gamma):
    return _profile(b"mntrGRAYXYZ ", {"kTRC": _curve(gamma)})


def cmyk_profile():
    """A press on which only the black ink shows: L* = 100 (1 − K), and a* = b* = 0."""
    ramp, table = bytes(range(256)), bytes([255, 128, 128, 0, 128, 128] * 8)
    lut = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + _fixed(np.eye(3)) + ramp * 4 + table + ramp * 3
    return _profile(b"prtrCMYKLab ", {"A2B0": lut})


def _fixed(numbers):
    return np.array(np.rint(np.multiply(numbers, 65536)), ">i4").tobytes()


def _curve(gamma):
    return b"para" + bytes(8) + _fixed(gamma)


def _profile(kind, tags):
    start, table, body = 132 + 12 * len(tags), struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += name.encode() + struct.pack(">II", start + len(body), len(data))
        body += data
    header = struct.pack(">III", start + len(body), 0, 0x02100000) + kind + bytes(12) + b"acsp"
    return (header.ljust(68, b"\0") + _fixed([0.9642, 1, 0.8249])).ljust(128, b"\0") + table + body
