"""Writing files so that a crash leaves the old one or the new one, and so that users' text stays text."""

import os
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

type Content = bytes | Callable[[Path], None]  # or what writes it, so that a large file is never held in memory


def write_atomically(path: Path, content: Content, sync_folder: bool = True) -> None:
    """Replace a file in one step. It would outlast a power cut once its folder is synced, here or by the caller."""
    make_folder(path.parent)
    temporary = path.with_name(f".{uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content if isinstance(content, bytes) else b"")
        if not isinstance(content, bytes):
            mode = temporary.stat().st_mode
            content(temporary)
            temporary.chmod(mode)  # safetensors lets only its owner read what it writes
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
        if sync_folder:
            sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> None:
    source.replace(target)
    sync(target.parent)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(folder: Path) -> None:
    """Send a folder's list of names to the disk. Windows cannot open a folder, and needs no such step."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def as_cell(text: str) -> str:
    """A CSV cell that a spreadsheet shows as text and never runs as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
