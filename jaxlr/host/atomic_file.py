"""Atomic replacement of a regular file, with its permissions and owner."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import BinaryIO

TEMPORARY_PREFIX = ".jaxlr-"
_ACL_ATTRIBUTE = "system.posix_acl_access"


@contextmanager
def open_atomic(path: str | PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` if the block raises no exception."""
    target_path, target_status = check_writable(path)
    directory = os.path.dirname(target_path)
    temporary_path = Path(directory, TEMPORARY_PREFIX + secrets.token_hex(8))
    # A descriptor outlives chmod, so nobody else may open the file before it has its permissions.
    opener = partial(os.open, mode=0o666 if target_status is None else 0)
    try:
        file = open(temporary_path, "xb", opener=opener)  # noqa: SIM115
    except OSError as error:
        cause = f"{error.strerror}. Choose a directory in which a temporary file can be created"
        raise OSError(error.errno, cause, target_path) from error
    try:
        with file:
            if target_status is not None:
                _copy_permissions(target_path, target_status, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_writable(path: str | PathLike[str]) -> tuple[str, os.stat_result | None]:
    """Raise unless `path` is a writable regular file, or a new name in an existing directory.

    Return the path after following symbolic links, and the file's status if it exists.
    """
    # Not normalized: pathlib would accept "file/" and "missing/../file", which open() refuses.
    target_path = os.fsdecode(path)
    try:
        status = os.stat(target_path)
    except FileNotFoundError:
        status = None
    if status is not None:
        if not stat.S_ISREG(status.st_mode):
            code = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL
            raise OSError(code, "Not a regular file. Choose another path", target_path)
        os.close(os.open(target_path, os.O_WRONLY))  # A rename ignores the file's permissions.
    while os.path.islink(target_path):
        target_path = os.path.join(os.path.dirname(target_path), os.readlink(target_path))
    directory, file_name = os.path.split(target_path)
    if not file_name:
        code = errno.EISDIR if directory else errno.ENOENT
        raise OSError(code, "The path has no file name. Append one", target_path)
    if not os.path.isdir(directory or os.curdir):
        cause = f"The parent directory {directory} does not exist. Create it first"
        raise OSError(errno.ENOENT, cause, target_path)
    return target_path, status


def _copy_permissions(target_path: str, target_status: os.stat_result, descriptor: int) -> None:
    """Give an open file the target's owner, group, access control list and mode."""
    status, owner = os.fstat(descriptor), (target_status.st_uid, target_status.st_gid)
    if (status.st_uid, status.st_gid) != owner:
        try:
            os.fchown(descriptor, *owner)
        except PermissionError as error:
            cause = (
                f"This process cannot keep the file's owner (uid {owner[0]}, gid {owner[1]}). "
                "Delete the file first, or choose another path"
            )
            raise OSError(error.errno, cause, target_path) from error
    if sys.platform == "linux":
        # With an ACL the mode's group bits are a mask, so the mode alone would widen access.
        if _has_acl(target_path):
            os.setxattr(descriptor, _ACL_ATTRIBUTE, os.getxattr(target_path, _ACL_ATTRIBUTE))
        elif _has_acl(descriptor):  # Inherited from the directory.
            os.removexattr(descriptor, _ACL_ATTRIBUTE)
    os.fchmod(descriptor, stat.S_IMODE(target_status.st_mode))


def _has_acl(file: str | int) -> bool:
    try:
        return sys.platform == "linux" and _ACL_ATTRIBUTE in os.listxattr(file)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return False
