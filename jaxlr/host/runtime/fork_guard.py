"""Detection of a JAX runtime that was inherited through fork().

A forked child inherits XLA's thread pools but not their threads, so a compilation blocks forever.
"""

import os
import sys
from pathlib import Path

from jax._src.xla_bridge import backends_are_initialized  # JAX has no public equivalent.

_PF_FORKNOEXEC = 0x40  # Linux process flag: forked, and has not called exec().
_XLA_THREAD_PREFIX = b"tf_XLA"


def check_runtime_not_inherited() -> None:
    """Raise RuntimeError if this process was forked after JAX's runtime had started."""
    if _is_runtime_inherited:
        raise RuntimeError(
            "This process was created by fork() after JAX had started in its parent, so JAX's "
            "threads do not exist here and a computation would deadlock. Create worker processes "
            'with multiprocessing.get_context("spawn") or "forkserver", or fork before the first '
            "JAX computation."
        )


def _detect_fork_before_import() -> bool:
    """Return whether the runtime was inherited before the fork handlers could be registered."""
    if sys.platform != "linux" or not backends_are_initialized():
        return False
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:  # /proc is not mounted.
        return False
    task_directories = Path("/proc/self/task").iterdir()
    return bool(flags & _PF_FORKNOEXEC) and not any(map(_is_xla_thread, task_directories))


def _is_xla_thread(task_directory: Path) -> bool:
    try:
        return (task_directory / "comm").read_bytes().startswith(_XLA_THREAD_PREFIX)
    except OSError:  # The thread has exited.
        return False


def _record_parent_state() -> None:
    # Read in the parent: the query takes a lock, which another thread may hold during the fork.
    global _was_initialized_at_fork
    _was_initialized_at_fork = backends_are_initialized()


def _record_child_state() -> None:
    global _is_runtime_inherited
    _is_runtime_inherited = _was_initialized_at_fork


_was_initialized_at_fork = False
_is_runtime_inherited = _detect_fork_before_import()

if sys.platform != "win32":
    os.register_at_fork(before=_record_parent_state, after_in_child=_record_child_state)
