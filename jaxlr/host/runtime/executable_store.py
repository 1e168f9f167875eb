"""A private directory of serialized executables, with a size limit.

Loading an executable runs code, so the directory is used only if no other user can write to it.
Any failure to read or write it costs a compilation and nothing else.
"""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

lazy import platformdirs

from jaxlr.host.atomic_file import TEMPORARY_PREFIX, open_atomic

MAX_STORE_BYTES = 2**29
_SUFFIX = ".jaxlr-executable"
_ACCESS_ERRORS = (OSError, RuntimeError)  # pathlib raises the second if there is no home directory.
_DIGEST_SIZE = hashlib.sha256().digest_size


def read_entry(key: str) -> bytes | None:
    """Return the content stored under `key`, or None if it is absent or damaged."""
    with suppress(*_ACCESS_ERRORS):
        if directory := _open_directory():
            path = directory / f"{key}{_SUFFIX}"
            entry = path.read_bytes()
            digest, content = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
            if digest == _compute_digest(key, content):
                with suppress(OSError):
                    os.utime(path)  # Eviction is by modification time.
                return content
    return None


def write_entry(key: str, content: bytes) -> None:
    """Store `content` atomically, and evict the least recently used entries beyond the limit."""
    with suppress(*_ACCESS_ERRORS):
        if directory := _open_directory():
            with open_atomic(directory / f"{key}{_SUFFIX}") as file:
                file.write(_compute_digest(key, content) + content)
            _evict_entries(directory)


def _compute_digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _open_directory() -> Path | None:
    """Create and return the directory, or return None if it is disabled or not private."""
    name = os.environ.get("JAXLR_CACHE_DIR")
    if name == "":
        return None
    parent = platformdirs.user_cache_path("jaxlr") if name is None else Path(name).expanduser()
    directory = parent / "executables"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if os.name == "posix" and (status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o77):
        return None
    return directory


def _evict_entries(directory: Path) -> None:
    entries = []
    # A process that is killed while it writes leaves a temporary file.
    for path in [*directory.glob(f"*{_SUFFIX}"), *directory.glob(f"{TEMPORARY_PREFIX}*")]:
        with suppress(FileNotFoundError):  # Another process has just removed it.
            entries.append((path.stat(), path))
    total_bytes = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total_bytes += status.st_size
        if total_bytes > MAX_STORE_BYTES:
            path.unlink(missing_ok=True)
