"""Sign the plots that a command draws, so that it can tell them from files it must not replace."""

from pathlib import Path
from typing import TYPE_CHECKING

from PIL import ExifTags, Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TAKE_METADATA = (".png", ".pdf", ".svg", ".eps", ".ps")  # Matplotlib's own formats
TAKE_EXIF = (".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".avif")  # those that it leaves to Pillow


def save_signed(figure: "Figure", path: Path, command: str) -> None:
    if path.suffix.lower() in TAKE_EXIF:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = _signature(command)
        figure.savefig(path, pil_kwargs={"exif": exif})
    elif path.suffix.lower() in TAKE_METADATA:
        figure.savefig(path, metadata={"Creator": _signature(command)})
    else:
        figure.savefig(path)


def is_free(path: Path, command: str) -> bool:
    """Whether nothing is there, or only a plot that the same command drew."""
    return not path.exists() or (
        path.is_file() and _signature(command).encode() in path.read_bytes()
    )


def _signature(command: str) -> str:
    return f"Drawn by numbaconv {command}"
