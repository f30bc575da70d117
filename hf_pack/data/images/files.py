"""An image as a record gives it, and as a viewer shows it. Pillow is imported only where there is one."""

import base64
import hashlib
import io
import os
import re
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from huggingface_hub import cached_assets_path

from hf_pack.core.pictures import key_of

Size = tuple[int, int]
TIMEOUT = 60  # seconds
_AN_IMAGES_NAME = re.compile(r"(?i)data:image/.*|(\S+ ){0,3}\S+\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic)(\?\S*)?")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*")
_SIZES: dict[bytes, Size] = {}  # of the files that have been decoded whole, by their keys


@dataclass(frozen=True, eq=False)
class Original:
    content: Any  # a path, a file's bytes, or a PIL image
    key: bytes
    size: Size  # upright

    @classmethod
    def of(cls, value: object, folders: Sequence[Path], fetches: bool) -> "Original":
        """Raises unless it can be shown. A relative path starts in one of the `folders`, or else here."""
        content = _located(value, folders, fetches)
        if not isinstance(content, Path | bytes):
            image = as_shown(content)
            return cls(content, key_of(np.array(image.size), image.tobytes()), image.size)
        if (key := key_of(data := _bytes_of(content))) not in _SIZES:
            _SIZES[key] = as_shown(data, content).size
        return cls(content, key, _SIZES[key])

    def shown(self) -> Any:
        if not isinstance(self.content, Path):
            return as_shown(self.content)
        if key_of(data := _bytes_of(self.content)) != self.key:
            raise ValueError(
                f"{self.content} was changed while it was being read. Leave the images alone during a run."
            )
        return as_shown(data)

    def __str__(self) -> str:
        return self.key.hex()


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise ImportError("Images need the images extra: pip install pillow torchvision") from None
    return Image


def as_shown(content: Any, source: object = None) -> Any:
    """Upright, in RGB, and on white where it is transparent."""
    library = pillow()
    from PIL import ImageCms, ImageOps

    try:
        image = ImageOps.exif_transpose(library.open(io.BytesIO(content)) if isinstance(content, bytes) else content)
    except Exception as error:  # each format's decoder fails in its own way
        name = f"its image {source}" if isinstance(source, Path) else "its image"
        cause = "it is in no format that Pillow reads" if isinstance(error, library.UnidentifiedImageError) else error
        raise ValueError(
            f"{name} cannot be read ({cause}). Save it again as PNG or JPEG, or remove the record."
        ) from None
    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip
        image = library.fromarray(_in_8_bits(np.asarray(image), image.info.get("transparency")))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            return ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
    if image.has_transparency_data:
        image = library.alpha_composite(library.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def looks_like_an_image(value: object, counts_names: bool) -> bool:
    """Without opening anything."""
    if isinstance(value, list | tuple):
        return bool(value) and looks_like_an_image(value[0], counts_names)
    if isinstance(value, str | os.PathLike):
        return counts_names and bool(_AN_IMAGES_NAME.fullmatch(os.fspath(value)[:2000]))
    if isinstance(value, Mapping):
        return looks_like_an_image(value.get("bytes") or value.get("path") or value.get("url"), counts_names)
    return value.startswith(_SIGNATURES) if isinstance(value, bytes) else type(value).__module__.startswith("PIL.")


def key_of_file(name: str, folders: Sequence[Path]) -> bytes:
    """Of its contents if it is found, and else of its name."""
    try:
        return key_of(_bytes_of(_found(name, folders)))
    except ValueError:
        return key_of(os.fsencode(name))


def _in_8_bits(grey: np.ndarray, transparent: int | None) -> np.ndarray:
    """Only 16 bits say what white is. Wider numbers get the least of the usual ranges that holds them."""
    usual = [65535] if grey.itemsize == 2 else [1, 255, 65535][grey.dtype.kind != "f" :]
    grey = np.nan_to_num(grey, posinf=0)
    white = next((top for top in usual if grey.max() <= top), grey.max())
    return np.where(grey == transparent, 255, grey * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _located(value: object, folders: Sequence[Path], fetches: bool) -> Any:
    if isinstance(value, Mapping):  # as `datasets` stores one, or OpenAI's `image_url`
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((), (3,), (4,)):
        return pillow().fromarray(value)
    if isinstance(value, pillow().Image):
        return value
    if not isinstance(value, str | os.PathLike) or not (name := os.fspath(value).strip()):
        raise ValueError(f"its image is {str(value)[:60]!r}. Give a path, a file's bytes or a PIL image.")
    if name.startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    if re.match(r"https?://", name, re.IGNORECASE):
        return _fetched(name, fetches)
    return _found(urllib.request.url2pathname(name[7:]) if name.startswith("file://") else name, folders)


def _found(name: str, folders: Sequence[Path]) -> Path:
    """A file from Windows has backslashes."""
    for places in (folders, [Path.cwd()]):
        for path in (name, name.replace("\\", "/")):
            candidates = (place / os.path.expanduser(path) for place in places)
            found = sorted({file.resolve() for file in candidates if os.path.isfile(file)})
            if found[1:]:
                raise ValueError(
                    f"its image {name!r} could be {found[0]} or {found[1]}. Make each folder a dataset of its own."
                )
            if found:
                return found[0]
    searched = ", ".join(map(str, dict.fromkeys([*folders, Path.cwd()])))
    where = "" if os.path.isabs(name) else f" in {searched}"
    raise ValueError(f"its image {name[:200]!r} is no file{where}. Correct the path, or remove the record.")


def _fetched(url: str, fetches: bool) -> Path:
    """Once, into Hugging Face's cache. A message leaves out the query, which may hold a secret."""
    shown = urlsplit(url)._replace(netloc=urlsplit(url).netloc.rpartition("@")[2], query="").geturl()
    if not fetches:
        raise ValueError(f"its image is a URL, {shown}. Download it and give its path, or set fetch_image_urls=True.")
    folder = cached_assets_path("hf_pack", subfolder="images")
    if not (file := folder / hashlib.sha256(url.encode()).hexdigest()).is_file():
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT) as response:
                data = response.read()
        except Exception as error:  # a socket, TLS and HTTP each have their own
            raise ValueError(
                f"its image {shown} cannot be fetched ({error}). Correct it, or remove the record."
            ) from None
        as_shown(data)  # a page of error is not kept
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as unfinished:
            unfinished.write(data)
        os.replace(unfinished.name, file)
    return file


def _bytes_of(content: Path | bytes) -> bytes:
    try:
        return content.read_bytes() if isinstance(content, Path) else content
    except OSError as error:
        raise ValueError(f"its image {content!s} cannot be read ({error.strerror}). Restore it.") from None
