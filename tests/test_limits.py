"""Oversized inputs are rejected in a process with too little memory to decode them."""

import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

RESOURCE_LIMITED_SCRIPT = """
import resource, sys
from fewshift import InputError
from fewshift.data.listing import Lister
from fewshift.data.images import scan_images
import fewshift.data.tiff

in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 200_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(resource.getrusage(0).ru_utime) + 10,) * 2)
for path in sys.argv[1:]:
    try:
        (image,) = scan_images(Lister().read(path, labeled=False).paths)
        image.decode(min_side=64)
        print(image.error)
    except InputError as error:
        print(error)
"""


def make_png_with_declared_size(side, dtype):
    Image.fromarray(np.zeros((1, 1), dtype)).save(buffer := io.BytesIO(), "PNG")
    data = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux RLIMIT_AS and /proc")
def test_oversized_files_are_rejected_within_memory_and_cpu_limits(tmp_path):
    (tmp_path / "large.png").write_bytes(make_png_with_declared_size(12_000, np.uint8))
    (tmp_path / "huge.png").write_bytes(make_png_with_declared_size(100_000, np.uint8))
    (tmp_path / "deep.png").write_bytes(make_png_with_declared_size(12_000, np.uint16))
    tiles = (np.zeros((1024, 1024), np.uint16) for _ in range(144))
    shape = {"shape": (12_288, 12_288), "dtype": "uint16", "tile": (1024, 1024)}
    tifffile.imwrite(tmp_path / "deep.tif", tiles, compression="zstd", **shape)
    for name in ("heavy.jpg", "labels.csv"):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 2 * 10**9)
    files = sorted(tmp_path.glob("*.*"))
    result = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *files], capture_output=True, text=True
    )
    assert ["limit" in line for line in result.stdout.splitlines()] == [True] * 6, result
