"""A study's result folder. docs/results.md describes the format, which later releases must keep reading."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from jaxmiss.errors import InputError
from jaxmiss.report.files import atomic

FORMAT_VERSION = 1
RECORD, ESTIMATES, SUMMARY, REPORT, LOCK = "study.json", "estimates", "summary.csv", "report.html", ".lock"
_CHUNK_NAME = re.compile(r"s(\d{5})-r(\d{9})-(\d{9})\.parquet")


class Chunk(NamedTuple):
    """The replicates start, ..., stop - 1 of one scenario."""

    scenario: int
    start: int
    stop: int


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()

    def chunk_path(self, chunk: Chunk) -> Path:
        return self.path / ESTIMATES / f"s{chunk.scenario:05d}-r{chunk.start:09d}-{chunk.stop:09d}.parquet"

    def chunks(self) -> list[Chunk]:
        """The finished chunks, in order."""
        matches = (_CHUNK_NAME.fullmatch(path.name) for path in (self.path / ESTIMATES).glob("*.parquet"))
        return sorted(Chunk(*map(int, match.groups())) for match in matches if match)

    @staticmethod
    def remaining(scenario: int, done: list[Chunk], replicates: int, size: int) -> Iterator[Chunk]:
        """Chunks of at most `size` for the replicates that the scenario's chunks `done` lack."""
        position = 0
        for _, start, stop in [*done, Chunk(scenario, replicates, replicates)]:
            while position < min(start, replicates):
                end = min(start, replicates, (position // size + 1) * size)
                yield Chunk(scenario, position, end)
                position = end
            position = max(position, stop)

    def read_record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / RECORD).read_text("utf-8"))
            version = int(record["format_version"])
        except OSError as error:
            raise InputError(f"{self.path} holds no study: cannot read {RECORD} ({error.strerror}).") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.path / RECORD} is not the record of a jaxmiss study, or is damaged.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}, from a newer jaxmiss. Upgrade to open it.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        with atomic(self.path / RECORD) as file:
            content = {"format_version": FORMAT_VERSION} | record
            file.write(json.dumps(content, indent=1, ensure_ascii=False).encode())

    def check(self, identity: dict[str, str]) -> dict[str, Any] | None:
        """The stored record if the folder holds this study, and None if it holds none. Refuses any other."""
        if not (self.path / RECORD).exists():
            if taken := [name for name in (ESTIMATES, SUMMARY, REPORT) if (self.path / name).exists()]:
                raise InputError(
                    f"{self.path} already holds {taken[0]}, which is not from this study. Choose another folder."
                )
            return None
        stored = self.read_record()
        if changed := [name for name, digest in identity.items() if stored["identity"].get(name) != digest]:
            # A changed grid changes every per-scenario part with it.
            raise InputError(
                f"{self.path} holds another study: it differs in its {'grid' if 'grid' in changed else changed[0]}. "
                "Choose another folder. The stored study still opens, with `jaxmiss show` or jm.open_study."
            )
        return stored

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder's lock, which the system releases if the process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK, blocking=False)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {self.path}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to the folder {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()
