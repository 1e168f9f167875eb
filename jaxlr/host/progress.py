"""The progress bar."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

lazy from tqdm.auto import tqdm


def open_progress_bar(is_enabled: bool, **options: Any) -> AbstractContextManager[Any]:
    """Return a context that gives a tqdm bar, or None unless `is_enabled`."""
    if not is_enabled:
        return nullcontext()
    return tqdm(mininterval=0, **options)
