"""A TIFF's samples, by what its tags say they mean. OpenImageIO misreads several kinds."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from scanfuse.data.images import colours
from scanfuse.data.images.picture import Picture

WHITE_IS_ZERO, GRAY, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
_CHANNELS = {WHITE_IS_ZERO: 1, GRAY: 1, RGB: 3, PALETTE: 1, CMYK: 4, LAB: 3}
_PREMULTIPLIED, _ALPHA = 1, 2  # kinds of extra sample


def _unmultiply(samples: np.ndarray) -> None:
    top = np.iinfo(samples.dtype).max
    straight = samples[..., :-1] * (top / samples[..., -1:].clip(1))
    samples[..., :-1] = straight.round().clip(0, top)


def _lab(samples: np.ndarray) -> np.ndarray:
    top = np.iinfo(samples.dtype).max
    chroma = samples[..., 1:].astype(f"i{samples.itemsize}") / np.float32((top + 1) / 256)
    return np.dstack([samples[..., :1] * np.float32(100 / top), chroma])


def _in_gray_or_rgb(shades: np.ndarray, kind: int, profile: bytes | None) -> np.ndarray:
    if kind == CMYK:
        return colours.to_srgb(shades, "cmyk", profile, shades.dtype)
    if kind == LAB:
        return colours.lab_to_srgb(_lab(shades), shades.dtype)
    return ~shades if kind == WHITE_IS_ZERO else shades


def _full_range(samples: np.ndarray, bits: int, dtype: Any) -> np.ndarray:
    if (top := np.iinfo(dtype).max) == 2**bits - 1:
        return samples
    return (samples * np.float32(top / (2**bits - 1))).round().astype(dtype)


def read_page(path: Path, number: int, profile: bytes | None, by_libtiff: np.ndarray) -> np.ndarray:
    """As gray or RGB, then any alpha. CMYK and Lab become sRGB. YCbCr is left to libtiff."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            page: Any = file.pages[number]
            if np.add(page.dataoffsets, page.databytecounts).max() > file.filehandle.size:
                raise ValueError("it is cut short")
            if page.photometric == YCBCR:
                return by_libtiff
            stored = np.concatenate(page.asarray(squeeze=False)[:, 0], 2)  # from planes
            palette = page.colormap
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    kind, extra, bits = page.photometric, tuple(page.extrasamples), int(np.max(page.bitspersample))
    if kind not in _CHANNELS or (kind == PALETTE and palette is None):
        raise ValueError(f"{path} has colours of an unusual kind ({kind}); save it as RGB")
    count, dtype = _CHANNELS[kind], np.uint16 if bits > 8 else np.uint8
    if stored.shape[2] != count + len(extra) or extra not in ((), (_ALPHA,), (_PREMULTIPLIED,)):
        raise ValueError(f"{path} has {stored.shape[2]} channels, and not all are colour or alpha")
    samples = _full_range(stored, bits, dtype)
    if kind == PALETTE:  # old writers fill its 16 bits with 8
        shades = _full_range(palette.T, 16 if palette.max() > 255 else 8, np.uint16)
        shades = shades >> 8 if dtype == np.uint8 else shades
        return np.dstack([shades.astype(dtype)[stored[..., 0].astype(int)], samples[..., 1:]])
    if extra == (_PREMULTIPLIED,):
        if kind == LAB:
            raise ValueError(f"{path} has Lab colours multiplied by alpha; save it as RGB")
        _unmultiply(samples)
    return np.dstack([_in_gray_or_rgb(samples[..., :count], kind, profile), samples[..., count:]])


def encode(picture: Picture) -> bytes:
    import tifffile

    file, samples = io.BytesIO(), picture.samples
    tifffile.imwrite(
        file,
        samples[..., 0] if samples.shape[2] == 1 else samples,
        bigtiff=samples.nbytes > 4e9,
        photometric="minisblack" if picture.is_gray else "rgb",
        planarconfig="contig",
        extrasamples=[_ALPHA] * picture.has_alpha,
        compression="zlib",
        predictor=True,
        iccprofile=picture.profile,
        resolution=picture.dpi,
        metadata=None,
    )
    return file.getvalue()
