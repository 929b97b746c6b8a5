"""Writes that are whole or absent, and the versioned manifests that describe a folder."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from .errors import QuorankError


class DamagedError(QuorankError):
    """A manifest is missing or unreadable, as opposed to too new."""


def _draft_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def sync(path: Path) -> None:
    """Flush a file or folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft file that takes the place of `path` if the block succeeds."""
    draft = _draft_of(path)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def require_unused(folder: Path) -> None:
    """Refuse an output path that exists, unless it is an empty folder."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise QuorankError(f"{folder} already exists and is not an empty folder; choose another --out or remove it")


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield a draft folder that becomes `folder` if the block succeeds. Never replaces existing files."""
    require_unused(folder)
    folder = folder.resolve()
    draft = _draft_of(folder)
    draft.mkdir()
    try:
        yield draft
        for path in draft.rglob("*"):
            sync(path)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def checksum(path: Path) -> str:
    """Return a file's size and CRC-32 as one string."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return f"{path.stat().st_size}:{crc:08x}"


def checksums(folder: Path) -> dict[str, str]:
    """Return the checksum of every file under a folder, by relative path."""
    return {str(path.relative_to(folder)): checksum(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def first_changed(folder: Path, expected: dict[str, str]) -> str | None:
    """Name the first file that is missing or differs from its recorded checksum."""
    for name, value in expected.items():
        if not (folder / name).is_file() or checksum(folder / name) != value:
            return name
    return None


class Manifest(BaseModel):
    """A manifest is the JSON file that marks a folder as ours and carries its format version."""

    FILE: ClassVar[str]
    DESCRIBES: ClassVar[str]
    VERSION: ClassVar[int] = 1

    @classmethod
    def migrated(cls, content: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Bring the content of an older version up to date. By default it is valid as it is."""
        return content

    def write(self, folder: Path) -> None:
        """Write the manifest into a folder, whole or not at all."""
        content = {"format_version": self.VERSION, **self.model_dump(mode="json")}
        write_text(folder / self.FILE, json.dumps(content, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a folder's manifest, of this or any earlier version."""
        path = folder / cls.FILE
        if not path.is_file():
            reason = f"it has no {cls.FILE}" if folder.exists() else "it does not exist"
            raise DamagedError(f"{folder} is not {cls.DESCRIBES}: {reason}")
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > cls.VERSION:
                raise QuorankError(f"{path} has format version {content['format_version']}; upgrade Quorank to read it")
            return cls.model_validate(
                cls.migrated(content, folder) if content["format_version"] < cls.VERSION else content
            )
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise DamagedError(f"{path} is damaged: {str(error).splitlines()[0]}") from error
