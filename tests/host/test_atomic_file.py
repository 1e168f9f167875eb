"""Atomic file replacement keeps permissions, and refuses what open() refuses."""

import os
import stat
import struct
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import jaxlr
from jaxlr.host.atomic_file import open_atomic
from tests.data import make_well_conditioned_data

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
requires_root = pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="needs root to create another user's file"
)
OTHER_ID = 65534


@pytest.fixture
def target(tmp_path, monkeypatch):
    """A relative path, which an unprivileged user can reach inside pytest's private directory."""
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o777)
    Path("model").write_bytes(b"old")
    return Path("model")


@contextmanager
def drop_privileges():
    original_uid = os.geteuid()
    os.seteuid(original_uid or OTHER_ID)
    try:
        yield
    finally:
        os.seteuid(original_uid)


def write_new_content(path):
    """Return the status of the temporary file before its first byte."""
    with open_atomic(path) as file:
        status = os.fstat(file.fileno())
        file.write(b"new")
    return status


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_mode_is_kept_from_the_first_byte(target, mode):
    target.chmod(mode)
    assert stat.S_IMODE(write_new_content(target).st_mode) == mode
    assert (stat.S_IMODE(target.stat().st_mode), target.read_bytes()) == (mode, b"new")


def test_new_file_has_the_mode_that_open_gives(target):
    assert write_new_content("other").st_mode == target.stat().st_mode


@requires_root
def test_owner_is_kept_from_the_first_byte(target):
    os.chown(target, OTHER_ID, OTHER_ID - 1)
    for status in (write_new_content(target), target.stat()):
        assert (status.st_uid, status.st_gid) == (OTHER_ID, OTHER_ID - 1)


@requires_root
def test_owner_that_cannot_be_kept_is_an_error(target):
    target.chmod(0o666)
    with drop_privileges(), pytest.raises(PermissionError, match="owner"):
        write_new_content(target)
    assert (os.listdir(), target.read_bytes()) == (["model"], b"old")


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's encoding of ACLs")
def test_access_control_list_is_kept(target):
    # (tag, permissions, id) of the owner, one named user, the group, the mask and others.
    entries = [(1, 6, -1), (2, 4, OTHER_ID), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(target, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("the file system has no ACLs")
    write_new_content(target)
    assert os.getxattr(target, "system.posix_acl_access") == acl


def test_read_only_file_is_refused(target):
    target.chmod(0o444)
    with drop_privileges(), pytest.raises(PermissionError, match="denied"):
        write_new_content(target)
    assert target.read_bytes() == b"old"


@pytest.mark.parametrize("path", ["", ".", "new/", "model/", "missing/../model", "loop", "x" * 300])
def test_path_that_open_refuses_is_refused(target, path):
    os.symlink("loop", "loop")
    with pytest.raises(OSError):
        open(path, "wb").close()
    with pytest.raises(OSError):
        write_new_content(path)
    assert (sorted(os.listdir()), target.read_bytes()) == (["loop", "model"], b"old")


@pytest.mark.parametrize("destination", ["model", "absent"])
def test_symbolic_link_is_followed(target, destination):
    os.mkdir("links")
    os.symlink(f"../{destination}", "links/latest")
    write_new_content("links/latest")
    assert os.path.islink("links/latest")
    assert Path(destination).read_bytes() == b"new"


def test_fifo_is_refused_by_save_and_as_a_checkpoint(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with pytest.raises(OSError, match="Not a regular file"):
        jaxlr.fit(*make_well_conditioned_data()).save(path)
    with pytest.raises(OSError, match="Not a regular file"):
        jaxlr.fit_batches(lambda: [make_well_conditioned_data()], checkpoint=path)
    assert path.is_fifo()
