"""Test data, and models that are constructed without a fit, so that nothing compiles."""

import pickle

import numpy as np
import pandas as pd

import jaxlr
from jaxlr.formula.parsing import read_formula


def make_frame():
    """Return 240 synthetic rows. RandomState's stream is frozen, so reference values stay valid."""
    rng, row_count = np.random.RandomState(7), 240
    data = pd.DataFrame(
        {"x": rng.uniform(1, 9, row_count).round(2), "z": rng.normal(size=row_count).round(2)}
    )
    data["g"], data["h"] = rng.choice(["a", "b", "c"], row_count), rng.choice(["u", "v"], row_count)
    data["code"], data["w"] = rng.choice([10, 20, 30], row_count), rng.randint(1, 5, row_count)
    data["off"] = rng.normal(0, 0.5, row_count).round(2)
    data["site"] = rng.randint(0, 20, row_count)
    data["day"] = rng.randint(0, 4, row_count)
    logit = 0.4 * (data.x - 5) + 0.5 * data.z + 0.8 * (data.g == "b") - 0.7 * (data.h == "v")
    data["y"] = (logit + data.off + rng.logistic(size=row_count) > 0).astype(int)
    data["when"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(data.day, "D")
    grades = data.g.map({"a": "low", "b": "mid", "c": "high"})
    data["grade"] = pd.Categorical(grades, ["low", "mid", "high"], ordered=True)
    return data


DATA = make_frame()


def read_design(formula, data=DATA, missing="raise", context=None, family=None, **row_arguments):
    return read_formula(formula, data, missing, context or {}, row_arguments, family=family)


def make_model(formula, data=DATA, **options):
    """Return a linear model of the formula's design whose coefficients are 1, 2, 3, ..."""
    design = read_design(formula, data, **options)
    return jaxlr.Model(
        coef=np.arange(1.0, len(design.X.names) + 1),
        intercept=0.0,
        family="gaussian",
        feature_names=design.X.names,
        classes=None,
        aliased=[],
        cost_history=np.zeros(1),
        status=jaxlr.Status.CONVERGED,
        has_intercept=design.intercept,
        penalised=False,
        firth=False,
        has_offset=design.offset is not None,
        _recipe=design.source.design_spec,
    )


def make_copies(model, directory, **load_options):
    """Return the model, a loaded copy and an unpickled copy."""
    model.save(directory / "model")
    return model, jaxlr.load(directory / "model", **load_options), pickle.loads(pickle.dumps(model))
