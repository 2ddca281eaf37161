"""The file of a checkpoint or a saved run: named sets of arrays in an SQLite database, written in transactions."""

import contextlib
import io
import os
import pathlib
import sqlite3
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_PIECE = 2**26  # bytes in a row: SQLite's limit is 10**9
_WAIT = 30.0  # seconds for another connection, such as a backup's, to let go of the file

Arrays = dict[str, np.ndarray]


class Format(NamedTuple):
    noun: str
    application_id: int
    version: int
    remedy: str  # for a file that is of another kind


CHECKPOINT = Format("checkpoint", 0x4A584D43, 1, "Choose another path.")  # "JXMC"
SAVED_RUN = Format("saved run", 0x4A584D52, 1, "A checkpoint is opened by the call of sample that wrote it.")  # "JXMR"


class CheckpointError(ValueError):
    """A checkpoint or a saved run is damaged, is in use, or belongs to another run. The file is left as it is.

    >>> issubclass(jaxmc.CheckpointError, ValueError)
    True
    """


class Archive:
    def __init__(self, path: str | os.PathLike[str], kind: Format = CHECKPOINT) -> None:
        self.path, self._kind = pathlib.Path(path), kind
        if not self.path.parent.is_dir() or self.path.is_dir():
            raise CheckpointError(f"A {kind.noun} must be a file in a folder that exists, not {self.path}.")

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep other runs from the file, though not readers. The system releases the lock if the process is killed.

        It is on an empty database beside the file. Where the folder is read-only, no run can write, so none is needed.
        """
        lock = self.path.resolve().with_name(f"{self.path.resolve().name}-lock")
        if not os.access(lock.parent, os.W_OK):
            yield
            return
        with contextlib.closing(sqlite3.connect(lock, timeout=0, isolation_level=None)) as db:
            try:
                opened = lock.stat()
                db.execute("PRAGMA journal_mode = OFF")
                db.execute("BEGIN EXCLUSIVE")
                ours = os.path.samestat(opened, lock.stat())  # unless a run that has just ended removed it
            except (sqlite3.OperationalError, FileNotFoundError):
                ours = False
            if not ours:
                raise self._in_use()
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # Windows cannot remove an open file
                    lock.unlink()

    def names(self) -> list[str]:
        """What has been saved: nothing, if the file is missing or was cut off before its first save."""
        if not self.path.exists():
            return []
        with self._reading() as db:
            kind, version, pages = (
                db.execute(f"PRAGMA {x}").fetchone()[0] for x in ("application_id", "user_version", "page_count")
            )
            if pages == 0 and self.path.stat().st_size == 0:
                return []
            if kind != self._kind.application_id:
                raise CheckpointError(f"{self.path} is not a jaxmc {self._kind.noun}. {self._kind.remedy}")
            if version > self._kind.version:
                raise CheckpointError(f"{self.path} has format version {version}, which needs a newer jaxmc.")
            return [name for (name,) in db.execute("SELECT DISTINCT name FROM parts ORDER BY name")]

    def read(self, name: str) -> Arrays:
        with self._reading() as db:
            pieces = db.execute("SELECT data FROM parts WHERE name = ? ORDER BY piece", (name,))
            with np.load(io.BytesIO(b"".join(data for (data,) in pieces)), allow_pickle=False) as arrays:
                return dict(arrays)  # the zip's CRC is checked here

    def write(self, parts: dict[str, Arrays]) -> None:
        """Add or replace all of `parts`, or none."""
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=_WAIT, isolation_level=None)) as db:
                db.execute("BEGIN IMMEDIATE")
                db.execute(f"PRAGMA application_id = {self._kind.application_id}")
                db.execute(f"PRAGMA user_version = {self._kind.version}")
                db.execute(
                    "CREATE TABLE IF NOT EXISTS parts (name TEXT, piece INTEGER, data BLOB, PRIMARY KEY (name, piece))"
                )
                for name, arrays in parts.items():
                    np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
                    data = buffer.getbuffer()
                    db.execute("DELETE FROM parts WHERE name = ?", (name,))
                    rows = ((name, i // _PIECE, data[i : i + _PIECE]) for i in range(0, len(data), _PIECE))
                    db.executemany("INSERT INTO parts VALUES (?, ?, ?)", rows)
                db.execute("COMMIT")
        except sqlite3.Error as error:
            self._refuse_if_busy(error)
            raise OSError(
                f"Could not write the {self._kind.noun} {self.path}: {error}. What it held before is intact."
            ) from error

    def damaged(self, detail: object) -> CheckpointError:
        return CheckpointError(
            f"The {self._kind.noun} {self.path} is damaged ({detail}). Restore it, or choose another path."
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=_WAIT)) as db:
                yield db
        except CheckpointError:
            raise
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, EOFError, TypeError, NotImplementedError) as error:
            self._refuse_if_busy(error)
            raise self.damaged(error) from error

    def _refuse_if_busy(self, error: Exception) -> None:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise self._in_use() from error

    def _in_use(self) -> CheckpointError:
        return CheckpointError(
            f"The {self._kind.noun} {self.path} is in use by another run or program, and is intact. Repeat the call "
            "when that has ended, or choose another path."
        )
