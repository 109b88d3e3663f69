"""Detect an image file's format from its magic bytes or its extension."""

import os
import re

MAGIC_BYTE_COUNT = 132

_SIGNATURES = {
    "camera raw": rb"II\*\x00....CR|IIR[OS]|MMOR|IIU\x00|FUJIFILMCCD|....ftypcrx |II\x1a\0\0\0HEAP",
    "DICOM": rb".{128}DICM",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(avi[fs]|m(if|sf)1....(....){0,4}avif)",
    "HEIC": rb"....ftyp(hei[cx]|hevc|mif1|msf1)",
    "JPEG 2000": rb"\x00\x00\x00\x0cjP  |\xff\x4f\xff\x51",
    "PPM": rb"P[1-6]\s+(#|\d+\s+\d+\s)",
}
_EXTENSIONS = {
    "read": "jpg jpeg jpe jfif png tif tiff bmp webp gif avif heic heif pbm pgm ppm pnm jp2 j2k",
    "camera raw": "3fr arw cr2 cr3 crw dng erf iiq nef nrw orf pef raf raw rw2 sr2 srf srw x3f",
    "DICOM": "dcm dicom ima",
    "JPEG XL": "jxl",
    "OpenEXR": "exr",
    "Targa": "tga",
}
_FORMAT_BY_EXTENSION = {
    f".{extension}": format_name
    for format_name, extensions in _EXTENSIONS.items()
    for extension in extensions.split()
}
# Files in these formats are listed as images, so they are reported instead of silently skipped.
UNSUPPORTED = set(_EXTENSIONS) - {"read"}


def detect_format(header: bytes) -> str | None:
    return next(
        (
            format_name
            for format_name, signature in _SIGNATURES.items()
            if re.match(signature, header, re.S)
        ),
        None,
    )


def get_format_by_extension(path: str) -> str | None:
    return _FORMAT_BY_EXTENSION.get(os.path.splitext(path)[1].lower())


def is_image(path: str) -> bool:
    """Return whether the extension or magic bytes indicate an image format, supported or not."""
    if get_format_by_extension(path):
        return True
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return bool(detect_format(file.read(MAGIC_BYTE_COUNT)))
    except OSError:
        return False


def describe_unsupported(format_name: str) -> str:
    return f"{format_name} files are not supported; convert them to PNG or TIFF"
