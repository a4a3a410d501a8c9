"""Files of tensors and text, written atomically and read without running code."""

from __future__ import annotations

import io
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import torch


def write(path: str | os.PathLike, kind: str, version: int, content: dict[str, Any]) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the old one whole."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": kind, "version": version, **content}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike, kind: str, version: int) -> dict[str, Any]:
    data = io.BytesIO(Path(path).expanduser().read_bytes())
    try:
        if zipfile.ZipFile(data).testzip():  # torch itself does not verify the checksums.
            raise zipfile.BadZipFile("A checksum does not match.")
        data.seek(0)
        content = torch.load(data, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, truncated, or not a {kind} file. Restore it, or check the path."
        ) from error
    if not isinstance(content, dict) or content.get("format") != kind:
        is_checkpoint = isinstance(content, dict) and "entries" in content
        remedy = "It is a checkpoint: repeat the sequential_design call." if is_checkpoint else "Check the path."
        raise ValueError(f"{path} is not a {kind} file. {remedy}")
    if content["version"] > version:
        raise ValueError(
            f"{path} has format version {content['version']}, newer than this package's {version}. Upgrade gpytorch_kb."
        )
    return content
