"""Reads and writes image files, keeping their depth, channels and colour profile."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.data.files import PathLike, atomically

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".tga", ".ppm", ".pgm")
_COLOUR_ATTRIBUTES = ("ICCProfile", "oiio:ColorSpace", "oiio:Gamma", "CICP")
_COMPRESSION = {"jpeg": "jpeg:95", "png": "rle", "webp": "lossless:20"}
# With run lengths, this packs a photograph as small as a full search does, seven times as fast.
_PNG_UP_FILTER = 32


@dataclass
class Picture:
    """Upright pixels. `samples` is (H, W, channels), uint8 or uint16: gray or RGB, then any alpha,
    by which the colours are not multiplied."""

    samples: np.ndarray
    file_format: str = "png"
    colour_attributes: list[tuple[str, Any, Any]] = field(default_factory=list)

    @property
    def size(self) -> tuple[int, int]:
        return self.samples.shape[0], self.samples.shape[1]

    @property
    def has_alpha(self) -> bool:
        return self.samples.shape[2] % 2 == 0

    def rgb(self) -> Tensor:
        """(1, 3, H, W) in [0, 1]."""
        return as_rgb(self.samples)

    def alpha(self) -> Tensor:
        return _as_tensor(self.samples[..., -1:])

    def with_pixels(self, rgb: Tensor, alpha: Tensor | None = None) -> "Picture":
        """Other pixels in this picture's depth, channels and colours."""
        planes = rgb if self.samples.shape[2] > 2 else rgb.mean(1, keepdim=True)
        if alpha is not None:
            planes = torch.cat([planes, alpha.to(planes)], 1)
        levels = planes[0].float().clamp(0, 1).mul_(np.iinfo(self.samples.dtype).max).round_()
        samples = levels.permute(1, 2, 0).cpu().numpy().astype(self.samples.dtype, order="C")
        return Picture(samples, self.file_format, self.colour_attributes)


def _as_tensor(samples: np.ndarray) -> Tensor:
    values = torch.from_numpy(samples.astype(np.float32, order="C"))
    return values.div_(np.iinfo(samples.dtype).max)[None].permute(0, 3, 1, 2)


def as_rgb(samples: np.ndarray) -> Tensor:
    return _as_tensor(samples[..., :3] if samples.shape[2] > 2 else samples[..., [0, 0, 0]])


def bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Keys' kernel with a = −0.5, widened when shrinking, as super-resolution papers use."""
    return F.interpolate(images, size, mode="bicubic", antialias=True)


def find_images(folder: Path) -> list[Path]:
    """The image files in a folder and its subfolders, relative to it. Hidden ones are left out."""
    if not folder.is_dir():
        raise NotADirectoryError(f"there is no folder {folder}")
    found = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    visible = (path for path in found if not any(part.startswith(".") for part in path.parts))
    images = sorted(path for path in visible if path.suffix.lower() in SUFFIXES)
    if not images:
        raise ValueError(f"{folder} holds no images ({', '.join(SUFFIXES)})")
    return images


def _name(path: PathLike) -> str:
    name = str(Path(path).absolute())
    if name != name.encode(errors="replace").decode():
        raise ValueError(f"the name {name!a} is not UTF-8; rename it")
    return name


def _open(path: PathLike) -> Any:
    import OpenImageIO as oiio

    Path(path).open("rb").close()  # for the system's own account of a missing or locked file
    hints = oiio.ImageSpec()
    hints["oiio:UnassociatedAlpha"] = 1
    file = oiio.ImageInput.open(_name(path), hints)
    if file is None:
        raise ValueError(f"{path} is not a readable image: {oiio.geterror().strip()}")
    return file


def _orientation(spec: Any) -> int:
    orientation = spec.get_int_attribute("Orientation", 1)
    return orientation if 1 <= orientation <= 8 else 1


def read_size(path: PathLike) -> tuple[int, int]:
    """The upright (H, W), from the header alone."""
    spec = _open(path).spec()
    return (spec.width, spec.height) if _orientation(spec) > 4 else (spec.height, spec.width)


def _upright(samples: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        samples = samples.swapaxes(0, 1)
    return np.flip(samples, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])


def _colour_attributes(spec: Any) -> list[tuple[str, Any, Any]]:
    """A CMYK profile is dropped, as the reader has turned those pixels into RGB."""
    kept = [(a.name, a.type, a.value) for a in spec.extra_attribs if a.name in _COLOUR_ATTRIBUTES]
    return [a for a in kept if a[0] != "ICCProfile" or bytes(a[2][16:20]) != b"CMYK"]


def read_image(path: PathLike) -> Picture:
    file = _open(path)
    spec = file.spec()
    if str(spec.format) not in ("uint8", "uint16") or spec.nchannels > 4:
        raise ValueError(
            f"{path} has {spec.nchannels} channels of {spec.format}; "
            "gray or RGB, with or without alpha, of up to 16 bits is needed"
        )
    samples = file.read_image(spec.format)
    error = file.geterror()  # a truncated JPEG still gives pixels
    if error or samples is None:
        raise ValueError(f"{path} is damaged: {error.strip()}")
    if file.seek_subimage(1, 0):
        raise ValueError(f"{path} has several frames or pages; save each as a file of its own")
    if spec.nchannels % 2 == 0 and file.format_name() == "tiff":
        if spec.alpha_channel < 0:
            raise ValueError(f"{path} has the channels {spec.channelnames}, and none is alpha")
        if not spec.get_int_attribute("oiio:UnassociatedAlpha"):
            top = np.iinfo(samples.dtype).max
            colours = samples[..., :-1] * (top / samples[..., -1:].clip(1))
            samples[..., :-1] = colours.round().clip(0, top)
    upright = _upright(samples, _orientation(spec))
    return Picture(upright, file.format_name(), _colour_attributes(spec))


def check_writable(picture: Picture, path: PathLike, file_format: str | None = None) -> Any:
    """Returns a writer for the format, or else for the path's suffix."""
    import OpenImageIO as oiio

    suffix = Path(path).suffix.lower()
    if file_format is None and suffix not in SUFFIXES:
        raise ValueError(f"{path} must end in one of {', '.join(SUFFIXES)}")
    writer = oiio.ImageOutput.create(file_format or suffix[1:])
    if writer is None:
        raise ValueError(f"{path} cannot be written: {oiio.geterror().strip()}")
    if picture.has_alpha and not writer.supports("alpha"):
        raise ValueError(f"{path} cannot hold the image's alpha channel; use .png")
    return writer


def write_image(picture: Picture, path: PathLike, file_format: str | None = None) -> None:
    import OpenImageIO as oiio

    writer = check_writable(picture, path, file_format)
    samples, name = picture.samples, writer.format_name()
    if name in ("webp", "bmp") and samples.shape[2] < 3 and (name == "webp" or picture.has_alpha):
        samples = samples[..., [0, 0, 0, 1][: samples.shape[2] + 2]]  # these have no such gray
    height, width, channels = samples.shape
    spec = oiio.ImageSpec(width, height, channels, str(samples.dtype))
    if channels == 2:
        spec.channelnames, spec.alpha_channel = ("Y", "A"), 1
    for attribute in picture.colour_attributes:
        spec.attribute(*attribute)
    spec["oiio:UnassociatedAlpha"] = 1
    spec["compression"] = _COMPRESSION.get(name, "zip")
    spec["jpeg:subsampling"] = "4:4:4"
    spec["png:filter"], spec["png:compressionLevel"] = _PNG_UP_FILTER, 1
    with atomically(path) as partial:
        pixels = np.ascontiguousarray(samples)
        if not (
            writer.open(_name(partial), spec) and writer.write_image(pixels) and writer.close()
        ):
            raise OSError(f"{path} cannot be written: {writer.geterror().strip()}")
