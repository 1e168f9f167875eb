"""Inference for probit, cloglog, poisson and ordinal models, against R's glm and MASS::polr."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlr
from tests import r

# Each case compiles six programs, so one case of each family runs by default.
DEFAULT_CASES = [
    "birthwt_probit_weights_offset",
    "menarche_cloglog",
    "insurance_poisson_offset",
    "housing_ordinal_weights",
]
CASES = [
    pytest.param(name, marks=() if name in DEFAULT_CASES else pytest.mark.extended)
    for name in r.FAMILY_CASES
]
SCALAR_STATISTICS = {"loglik", "aic", "bic", "nobs", "df_residual", "df_null"}
SCALAR_STATISTICS |= {"deviance", "null_deviance"}


def convert_to_r_name(name):
    return name.replace("[T.", "").replace("]", "").replace("Intercept", "(Intercept)")


def assert_matches(actual, expected):
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.default_stride(5)
@pytest.mark.parametrize("name", CASES)
def test_all_statistics_of_a_formula_fit_match_r(name):
    case, data, _ = r.load(name)
    results = case["results"]
    options = {key: data.eval(case[key]) for key in ("weights", "offset") if key in case}
    if "classes" in case:
        response = data.eval(case["response"], engine="python")
        outcome = case["formula"].partition(" ~")[0]
        data[outcome] = pd.Categorical(response, case["classes"], ordered=True)
    for factor, levels in case.get("factors", {}).items():
        data[factor] = pd.Categorical(data[factor], levels)
    model = jaxlr.fit_formula(case["formula"], data, family=case["family"], **options)
    inference = model.inference("model")

    threshold_names = case.get("threshold_names", [])
    names = [*map(convert_to_r_name, inference.names)]
    assert names == (threshold_names or case["terms"][:1]) + case["terms"][1:]
    assert_matches(inference.estimate, results.get("thresholds", []) + results["coef"])
    for key in SCALAR_STATISTICS & results.keys():
        assert_matches(getattr(inference, key), results[key])

    covariances = {"se_observed": inference, "se_HC0_observed": model.inference("hc0")}
    if "se_HC0_observed_counts" in results:
        covariances["se_HC0_observed_counts"] = model.inference("hc0", counts=True)
    for key, actual in covariances.items():  # R lists the thresholds last.
        assert_matches(actual.stderr, np.roll(results[key], len(threshold_names)))

    tests, drop1 = inference.lr_test(), results["drop1"]
    assert list(tests) == list(inference.wald_test()) == drop1["terms"]
    assert_matches([*tests.values()], np.column_stack([drop1["lr"], drop1["df"], drop1["p"]]))

    bounds = inference.conf_int(method="profile")
    for parameter, expected in results["profile_ci95"].items():
        assert_matches(bounds[names.index(parameter)], expected)

    effects = inference.marginal_effects()
    effect_names = [*map(convert_to_r_name, effects.names)]
    prefixes = [f"{label}: " for label in case["classes"]] if "classes" in case else [""]
    for column, expected in results["margins"].items():
        indices = [effect_names.index(prefix + column) for prefix in prefixes]
        assert_matches(effects.estimate[indices], expected["effect"])
        assert_matches(effects.stderr[indices], expected["se"])
