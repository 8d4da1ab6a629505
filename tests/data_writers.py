"""Data files written from their formats' descriptions, without hotlap or Pillow."""

import io
import pickle
import struct
import tarfile
import zipfile
import zlib

CIFAR_FILES = {
    10: [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"],
    100: ["train", "test"],
}


def cifar_batch(images, labels, classes, protocol):
    """A pickle, or for the protocol None the binary layout. `images` are N×32×32×RGB."""
    rows = [b"".join(image[..., colour].tobytes() for colour in range(3)) for image in images]
    if protocol is None:
        heads = [bytes([label] if classes == 10 else [label // 5, label]) for label in labels]
        return b"".join(head + row for head, row in zip(heads, rows, strict=True))
    data = images.reshape(len(images), -1).copy()
    data[:] = [list(row) for row in rows]
    names = {b"labels": labels}
    if classes == 100:
        names = {b"coarse_labels": [label // 5 for label in labels], b"fine_labels": labels}
    return pickle.dumps({b"data": data, **names}, protocol)


def _samples(image, deep):
    return (image.astype("u2") * 257).astype(">u2").tobytes() if deep else image.tobytes()


def png(image, deep=False):
    """`image` is H×W×(1, 3 or 4) bytes. `deep` widens them to 16 bits."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = image.shape
    colour_type = {1: 0, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBBBB", width, height, 16 if deep else 8, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + _samples(row, deep) for row in image))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


def netpbm(image, deep=False):
    height, width, channels = image.shape
    header = f"P{5 if channels == 1 else 6}\n{width} {height}\n{65535 if deep else 255}\n"
    return header.encode() + _samples(image[..., :3], deep)


def archive(files, suffix):
    buffer = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(buffer, "w") as zipped:
            for name, content in files.items():
                zipped.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()
    packing = suffix.removeprefix(".tar").strip(".")
    options = {"preset": 0} if packing == "xz" else {}
    with tarfile.open(fileobj=buffer, mode=f"w:{packing}", **options) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
