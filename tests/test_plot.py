"""`jaxlr.plot`, for each family."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, ndtr

import jaxlr
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data(0, column_count=2)
COEF, THRESHOLDS = np.array([1.0, -0.5]), np.array([-1.0, 1.5])
z = X @ COEF
INVERSE_LINKS = {"binomial": expit, "probit": ndtr, "cloglog": lambda z: -np.expm1(-np.exp(z))}


def make_model(family, classes=None, thresholds=None):
    """Construct a model with coefficients COEF, so that no solver compiles."""
    return jaxlr.Model(
        coef=COEF,
        intercept=0.0,
        thresholds=thresholds,
        family=family,
        feature_names=None,
        classes=None if classes is None else np.array(classes),
        aliased=[],
        cost_history=np.array([0.5, -1.0]),
        status=jaxlr.Status.CONVERGED,
        has_intercept=True,
        penalised=False,
        firth=False,
    )


def make_axes():
    return Figure().subplots()


def get_boundaries(ax):
    contours = (each for each in ax.collections if not getattr(each, "filled", True))
    return [contour.get_paths()[0].vertices for contour in contours]


def test_boundary_has_zero_logit_and_column_names_are_not_mathtext():
    frame = pd.DataFrame(X, columns=[r"$\bad$", "v"])
    model = jaxlr.fit(frame, y)
    ax = jaxlr.plot.decision_boundary(model, frame, y, ax=make_axes())
    line = ax.collections[1].get_paths()[0].vertices
    assert len(line) > 100
    assert_allclose(model.decision_function(line), np.zeros(len(line)), atol=1e-4)
    ax.figure.draw_without_rendering()  # Raises if the name is parsed as mathtext.


def test_convergence_draws_the_cost_history():
    model = jaxlr.fit(*make_well_conditioned_data())
    ax = jaxlr.plot.convergence(model, ax=make_axes())
    assert_array_equal(ax.lines[0].get_ydata(), model.cost_history)


@pytest.mark.parametrize("family", INVERSE_LINKS)
def test_binary_plots_use_the_inverse_link_of_the_family(family):
    model, inverse_link = make_model(family, [0, 1]), INVERSE_LINKS[family]
    (boundary,) = get_boundaries(jaxlr.plot.decision_boundary(model, X, y, ax=make_axes()))
    assert_allclose(inverse_link(boundary @ COEF), 0.5, atol=1e-4)
    curve = jaxlr.plot.calibration(model, X, y, bins=3, ax=make_axes()).lines[1]
    assert_allclose(curve.get_xdata(), np.sort(inverse_link(z)).reshape(3, -1).mean(axis=1))


def test_ordinal_plots_use_the_probability_of_each_class():
    def compute_probabilities(X):
        return np.diff(expit(THRESHOLDS - (X @ COEF)[:, None]), prepend=0, append=1)

    model = make_model("ordinal", ["low", "mid", "high"], THRESHOLDS)
    labels = model.classes[np.searchsorted(THRESHOLDS, z)]
    boundaries = get_boundaries(jaxlr.plot.decision_boundary(model, X, labels, ax=make_axes()))
    assert len(boundaries) == 3
    _, second, first = np.sort(compute_probabilities(np.concatenate(boundaries))).T
    assert_allclose(first, second, atol=1e-4)
    _, *curves = jaxlr.plot.calibration(model, X, labels, bins=1, ax=make_axes()).lines
    assert_allclose([c.get_xdata()[0] for c in curves], compute_probabilities(X).mean(axis=0))
    assert_allclose([c.get_ydata()[0] for c in curves], (labels[:, None] == model.classes).mean(0))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gaussian", "gaussian"),
        ("poisson", "poisson"),
        (jaxlr.Family(loss=max, mean=abs), "custom"),
    ],
)
def test_model_without_classes_has_a_cost_plot_but_no_class_plots(family, name):
    model = make_model(family)
    for draw in (jaxlr.plot.decision_boundary, jaxlr.plot.calibration):
        with pytest.raises(ValueError, match=f"requires a model with classes, but a {name} model"):
            draw(model, X, y)
    assert jaxlr.plot.convergence(model, ax=make_axes()).lines[0].get_ydata().tolist() == [0.5, -1]
