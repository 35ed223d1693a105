"""Reads and writes image files, keeping their depth, channels, colours and print size."""

from scanfuse.data.images.finding import find_images
from scanfuse.data.images.picture import Picture
from scanfuse.data.images.reading import read_image, read_size
from scanfuse.data.images.writing import check_writable, write_image
from scanfuse.data.pixels import bicubic

__all__ = [
    "Picture",
    "bicubic",
    "check_writable",
    "find_images",
    "read_image",
    "read_size",
    "write_image",
]
