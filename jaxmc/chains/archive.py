"""The checkpoint file: named sets of arrays in an SQLite database, whose transactions make each save atomic."""

import contextlib
import io
import os
import pathlib
import sqlite3
import zipfile
from collections.abc import Iterator

import numpy as np

APPLICATION_ID, VERSION = 0x4A584D43, 1  # "JXMC"
_PIECE = 2**26  # bytes in a row: SQLite's limit is 10**9

Arrays = dict[str, np.ndarray]


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another run. The file is left as it is.

    >>> issubclass(jaxmc.CheckpointError, ValueError)
    True
    """


class Archive:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = pathlib.Path(path)
        if not self.path.parent.is_dir() or self.path.is_dir():
            raise CheckpointError(f"checkpoint must name a file in a folder that exists, not {self.path}.")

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
            if kind != APPLICATION_ID:
                raise CheckpointError(f"{self.path} is not a jaxmc checkpoint. Choose another path.")
            if version > VERSION:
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
            with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as db:
                db.execute("BEGIN IMMEDIATE")
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {VERSION}")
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
            raise OSError(
                f"Could not write the checkpoint {self.path}: {error}. What it held before is intact."
            ) from error

    def damaged(self, detail: object) -> CheckpointError:
        return CheckpointError(f"The checkpoint {self.path} is damaged ({detail}). Restore it, or choose another path.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self.path)) as db:
                yield db
        except CheckpointError:
            raise
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, EOFError, TypeError, NotImplementedError) as error:
            raise self.damaged(error) from error
