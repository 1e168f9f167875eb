"""`fit_batches`: the exact optimum of data that are read a batch at a time."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from jaxlr.api.fit import fit_dataset, read_solver_options
from jaxlr.api.model import Model
from jaxlr.core.families.custom import Family
from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.core.solvers.methods import check_stopping_criteria
from jaxlr.host.datasets import checkpoint as checkpoints
from jaxlr.host.datasets.batch import Batch, check_batch_class_offset
from jaxlr.host.datasets.batch_source import BatchSource
from jaxlr.host.datasets.priority_sampling import PrioritySampler
from jaxlr.host.datasets.storage_statistics import StorageStatistics
from jaxlr.host.datasets.streaming import StreamingDataset, build_streaming_dataset
from jaxlr.host.datasets.summary import DatasetSummary
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.progress import open_progress_bar
from jaxlr.host.runtime.fork_guard import check_runtime_not_inherited
from jaxlr.host.validation.fit_arguments import ModelArguments

_MATRIX_FREE_MAX_STEPS = 1000  # With no Hessian of all rows, the steps converge only linearly.


def fit_batches(
    make_batches: Callable[[], Iterable[Any]],
    *,
    family: str | Family | None = None,
    l2: Any = 0.0,
    l1: Any = 0.0,
    intercept: bool = True,
    init: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = False,
) -> Model:
    """Return the result of `fit`, in memory that is independent of the row count.

    Args:
        make_batches: Each call starts a pass, and yields (X, y), (X, y, weights) or
            (X, y, weights, offset), where weights may be None. X may be sparse, or a frame
            with categorical columns. Every pass must give the same rows, in any order and any
            batches. It may run on another thread, under the JAX settings of this call, and may
            reuse a batch's memory for the next.
        checkpoint: A file that is written after each step, and resumed from if it exists.
        progress: Whether to show each pass on standard error.

    The other arguments, the errors and the warnings are those of `fit`.
    """
    check_runtime_not_inherited()  # Before the source, which may itself use JAX.
    check_stopping_criteria(tol, max_steps)
    saved = None if checkpoint is None else checkpoints.read_checkpoint(checkpoint)
    arguments = ModelArguments(family, l2, l1, intercept, init)
    with open_progress_bar(
        progress, desc="jaxlr.fit_batches", unit=" rows", unit_scale=True
    ) as bar:
        source = BatchSource(
            make_batches, arguments, None if saved is None else saved.identity.hasher, bar
        )
        dataset, spec = _read_first_pass(source, arguments)
        if max_steps is None and spec.column_count * spec.family.predictor_count > MAX_HESSIAN_SIZE:
            max_steps = _MATRIX_FREE_MAX_STEPS
        options = read_solver_options(dataset, spec, "auto", tol, max_steps)
        if checkpoint is not None:
            identity = checkpoints.build_fit_identity(source, dataset, spec, options.tol)
            if saved is not None:
                spec = checkpoints.resume_from_checkpoint(checkpoint, saved, identity, spec)
            writer = partial(checkpoints.write_checkpoint, checkpoint, identity)
            dataset = replace(dataset, checkpoint_writer=writer)
        try:
            model = fit_dataset(dataset, spec, options)
        except KeyboardInterrupt:
            dataset.reader.cancel_pass()
            raise
        source.progress_bar = None
    return model


def _read_first_pass(
    source: BatchSource, arguments: ModelArguments
) -> tuple[StreamingDataset, ModelSpec]:
    """Draw a sample of the rows, and find the totals, the classes and the rank."""
    summary, sampler = DatasetSummary(), PrioritySampler()
    storage: StorageStatistics | None = None

    def summarize_batch(batch: Batch) -> tuple[()]:
        nonlocal storage
        if storage is None:
            storage = StorageStatistics(batch.X.column_count)
        summary.add_batch(batch, arguments)
        sampler.add_batch(batch)
        storage.add_matrix(batch.X)
        return ()

    list(source.flat_map(summarize_batch))
    encoding, spec = summary.resolve_model(arguments)
    assert storage is not None
    sample, totals = sampler.build_sample(), summary.get_totals()
    _check_offset_shape(sample, spec)
    source.check_batch = partial(check_batch_class_offset, encoding=encoding)
    return build_streaming_dataset(source, sample, encoding, totals, spec, storage), spec


def _check_offset_shape(sample: Batch, spec: ModelSpec) -> None:
    class_count = spec.family.score_count
    expected = (class_count,) if class_count else ()
    if sample.offset is not None and (shape := sample.offset.shape[1:]) != expected:
        unit = f"each row and each of the {class_count} classes" if class_count else "each row"
        raise ValueError(
            f"offset has {shape[0] if shape else 1} value(s) for each row, but the "
            f"{spec.family.name} family needs one for {unit}. Yield that shape in every batch."
        )
