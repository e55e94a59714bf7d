"""Compiled kernels on disk, one self-checking file each.

numba's own cache misses edits to a callee, can mix up the entries of two writers, and fails on a damaged
file or a read-only home. Here a file appears by rename, and one that does not verify is compiled again.
"""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

import llvmlite
import numba

from jitcaffe import kernels

_DIGEST_BYTES = hashlib.sha256().digest_size
_SOURCE_DIRECTORY = Path(kernels.__file__).parent


def is_fingerprinted(source_path: Path) -> bool:
    """Whether an edit to this source file invalidates the whole cache."""
    return source_path.is_relative_to(_SOURCE_DIRECTORY)


@cache
def _compute_fingerprint() -> str:
    """A hash of the sources and compiler versions. A kernel's argument types and device belong in its key."""
    versions = numba.__version__, llvmlite.__version__, numba.config.OPT
    digest = hashlib.sha256(repr(versions).encode())
    for source in sorted(_SOURCE_DIRECTORY.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _get_entry_path(key: str) -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("JITCAFFE_CACHE_DIR") or Path(user_cache, "jitcaffe")
    return Path(root, _compute_fingerprint(), hashlib.sha256(key.encode()).hexdigest()[:32])


def load(key: str) -> bytes | None:
    try:
        stored = _get_entry_path(key).read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    return content if stored[:_DIGEST_BYTES] == hashlib.sha256(key.encode() + content).digest() else None


def save(key: str, content: bytes) -> None:
    """Store `content` under `key`. Write errors are ignored, as a missing entry only costs a compilation."""
    path = _get_entry_path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, path.name)
            temporary_path.write_bytes(hashlib.sha256(key.encode() + content).digest() + content)
            temporary_path.replace(path)
