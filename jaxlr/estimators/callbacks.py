"""scikit-learn's callback hooks, with one task for each Newton step."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, cast

from sklearn.callback import with_callbacks

type Attributes = dict[str, Any]  # Fitted attributes by name.


def tear_down_callbacks[Method: Callable[..., Any]](fit: Method) -> Method:
    """Replace `with_callbacks`, whose stack frame would be the location of every warning."""

    @wraps(fit)
    def fit_and_tear_down(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return fit(estimator, *args, **kwargs)
        finally:
            with_callbacks(lambda estimator: None)(estimator)

    return cast(Method, fit_and_tear_down)


class HookArguments(NamedTuple):
    """The arguments of every hook call in one fit."""

    estimator: Any
    X: Any
    y: Any
    begin_metadata: dict[str, Any]
    end_metadata: dict[str, Any]

    def begin_task(self, context: Any, get_attributes: Callable[[], Attributes] | None) -> None:
        context.call_on_fit_task_begin(
            estimator=self.estimator,
            X=self.X,
            y=self.y,
            metadata=self.begin_metadata,
            reconstruction_attributes=get_attributes,
        )

    def end_task(self, context: Any, get_attributes: Callable[[], Attributes] | None) -> bool:
        """Return whether a callback requests a stop."""
        return context.call_on_fit_task_end(
            estimator=self.estimator,
            X=self.X,
            y=self.y,
            metadata=self.end_metadata,
            reconstruction_attributes=get_attributes,
        )


class _StopRequestedError(Exception):
    """Unwinds the solver when a callback requests a stop."""


class StepMonitor:
    """Calls the hooks from the solver's progress reports, through the interface of a tqdm bar.

    The compiled loop takes several steps in a call and keeps no iterate, so `fit_steps(k)` repeats
    the fit with a limit of k steps. It runs only if a hook takes `fitted_estimator`, or stops the
    fit. As in scikit-learn, the last task is empty: it begins before convergence is known.
    """

    def __init__(
        self,
        hooks: HookArguments,
        root_context: Any,
        fit_steps: Callable[[int], Attributes],
        bar: Any,
    ) -> None:
        self._hooks, self._root_context, self._bar = hooks, root_context, bar
        self._fit_steps = fit_steps
        self._attributes_by_step: dict[int, Attributes] = {}
        self._ended_task_count = 0
        self.n = 0  # The solver's step count, under tqdm's name. It resets when the solver does.

    def run(self, fit: Callable[[StepMonitor], Attributes]) -> Attributes:
        """Return the result of `fit(self)`, or that of the step at which a callback stopped it."""
        self._begin_step()
        try:
            attributes = fit(self)
            self._end_steps(max(int(attributes["n_iter_"][0]), 1))
        except _StopRequestedError:
            return self._get_attributes(self._ended_task_count)
        self._context.call_on_fit_task_end(estimator=self._hooks.estimator)
        return attributes

    def update(self, step_count: int = 1) -> None:
        self.n += step_count
        if self._bar is not None:
            self._bar.update(step_count)
        self._end_steps(min(self.n, self._root_context.max_subtasks - 1))

    def set_postfix(self, **fields: Any) -> None:
        if self._bar is not None:
            self._bar.set_postfix(**fields)

    def _begin_step(self) -> None:
        self._context = self._root_context.subcontext(task_name="newton-iter")
        self._hooks.begin_task(self._context, partial(self._get_attributes, self._ended_task_count))

    def _end_steps(self, step_count: int) -> None:
        while self._ended_task_count < step_count:
            self._ended_task_count += 1
            get_attributes = partial(self._get_attributes, self._ended_task_count)
            if self._hooks.end_task(self._context, get_attributes):
                raise _StopRequestedError
            self._begin_step()

    def _get_attributes(self, step_count: int) -> Attributes:
        if step_count not in self._attributes_by_step:
            self._attributes_by_step = {step_count: self._fit_steps(step_count)}
        return self._attributes_by_step[step_count]
