"""Writing a file whole or not at all."""

import os
from pathlib import Path

from dist_dro.errors import InputError


def write_whole(path: Path, content: bytes | str) -> None:
    """A kill or a full disk leaves the old file, or none. The caller holds the folder's lock."""
    partial = path.with_name(".partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"could not write {path}: {error.strerror}") from error
