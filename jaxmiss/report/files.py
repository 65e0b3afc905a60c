"""Result files: their formats, and writing one so that it appears whole or not at all."""

import enum
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jaxmiss.errors import InputError


class Format(enum.StrEnum):
    text = "text"
    csv = "csv"
    json = "json"
    html = "html"
    xlsx = "xlsx"

    @classmethod
    def of(cls, path: Path) -> "Format":
        ending = path.suffix[1:].lower()
        name = {"txt": "text", "htm": "html", "": "text"}.get(ending, ending)
        if name not in cls.__members__:
            raise InputError(f"Cannot tell the format of {path}. End it in .txt, .csv, .json, .html or .xlsx.")
        return cls[name]


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is written. Parquet readers ignore its hidden draft."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
