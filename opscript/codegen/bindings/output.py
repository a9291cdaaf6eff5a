"""Writing files so that a failure leaves the old ones whole."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path


def write_changed(folder: Path, files: Mapping[str, str], *, check: bool = False) -> list[Path]:
    """Replace the files whose text differs, and return their paths. With `check`, only return them."""
    contents = {folder / name: text.encode() for name, text in files.items()}
    stale = {path: data for path, data in contents.items() if not path.exists() or _read(path) != data}
    if stale and not check:
        folder.mkdir(parents=True, exist_ok=True)
        replace_files(stale)
    return list(stale)


def _read(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")  # git on Windows checks files out with CRLF


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its target, and only then rename them."""
    drafts = {path: path.with_name(f".{path.name}.{os.urandom(4).hex()}") for path in contents}
    with contextlib.ExitStack() as cleanup:
        for path, draft in drafts.items():
            path.parent.stat()  # so that an error names the folder and not the draft
            cleanup.callback(draft.unlink, missing_ok=True)
            draft.write_bytes(contents[path])
        for path, draft in drafts.items():
            draft.replace(path)
