"""Evaluation of a compiled function of the `Problem` at a given theta."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.problem import build_problem
from jaxlr.core.solvers.methods import InitialValues
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.fitting.column_padding import get_column_padding
from jaxlr.host.fitting.solver_driver import build_initial_values
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.devices import enable_float64
from jaxlr.host.validation.arrays import IndexArray


def _call_with_problem(
    function: Callable[..., Any],
    data: DeviceDataset,
    initial: InitialValues,
    family: BaseFamily,
    *arguments: Array,
) -> Any:
    problem = build_problem(
        data,
        family,
        initial.l2,
        initial.l1,
        initial.free_mask,
        standardize=True,
        bounds=initial.bounds,
    )
    result = function(problem, problem.to_solver(initial.theta), *arguments)
    return data.X.replicate(result)


_call_with_problem_program = CompiledFunction(_call_with_problem, static_argnums=(0, 3))


class DeviceEvaluator:
    """Transfers a dataset to the device once, for any number of calls of `evaluate`.

    Attributes:
        padding: The caller applies it to any argument or result that has an axis of columns.
    """

    def __init__(self, dataset: Dataset, spec: ModelSpec) -> None:
        self._dataset = dataset
        with enable_float64():
            self._data = dataset.to_device(spec)
        self.padding = get_column_padding(self._data, spec)

    def evaluate(
        self,
        spec: ModelSpec,
        fixed_columns: IndexArray,
        function: Callable[..., Any],
        *arguments: Any,
    ) -> Any:
        """Return `function(problem, theta, *arguments)`, with NumPy arrays as its leaves.

        `problem` has the penalties of `spec`, and theta is `spec.init` in the solver's units.
        `function` is a static argument, so each new function object is compiled.
        """
        with enable_float64():
            initial = build_initial_values(self._dataset, spec, fixed_columns, self.padding)
            result = _call_with_problem_program(
                function, self._data, initial, spec.family, *arguments
            )
            result = jax.tree.map(np.asarray, result)
        self._dataset.raise_pending_error()
        return result
