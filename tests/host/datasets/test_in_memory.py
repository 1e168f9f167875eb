"""X goes to the device once for each call, and no result keeps that copy."""

import gc
import weakref

import pytest

import jaxlr
from jaxlr.estimators import LogisticRegressionCV
from jaxlr.host.datasets import in_memory
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data()


@pytest.fixture
def matrix_references(monkeypatch):
    """A weak reference to each matrix that is built for the solver."""
    references, build_matrix = [], in_memory.build_device_matrix

    def record_matrix(*arguments):
        result = build_matrix(*arguments)
        references.append(weakref.ref(result.matrix))
        return result

    monkeypatch.setattr(in_memory, "build_device_matrix", record_matrix)
    return references


def test_path_builds_x_once(matrix_references):
    jaxlr.fit_path(X, y, alphas=3)
    assert len(matrix_references) == 1


def test_cross_validation_builds_x_once(matrix_references):
    LogisticRegressionCV(alphas=2, cv=2).fit(X, y)
    assert len(matrix_references) == 1


def test_fit_and_inference_each_build_x_once_and_release_it(matrix_references):
    model = jaxlr.fit(X, y)
    inference = model.inference(cov="hc0")
    gc.collect()
    assert [reference() for reference in matrix_references] == [None, None]
    assert inference.cov_type == "hc0"
