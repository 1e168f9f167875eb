"""Inference for binomial and multinomial formula fits, against R's results."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlr
from tests import r

ATTRIBUTES = {"coef": "estimate", "se": "stderr", "p": "pvalues"}
ATTRIBUTES |= {name: name for name in ("z", "cov", "deviance", "null_deviance", "loglik", "aic")}
ATTRIBUTES |= {name: name for name in ("df_residual", "df_null", "penalized_loglik")}
CASES = [name for name in r.PACKAGES if name != "pima_glmnet"]
CASES += ["default_islr", "endometrial_firth", "saheart_esl"]


@pytest.mark.default_stride(5)
@pytest.mark.parametrize("name", CASES)
def test_all_statistics_of_a_formula_fit_match_r(name):
    case, data, X = r.load(name)
    results, options = case["results"], {"firth": name.endswith("firth")}
    columns = {"weights": "weights", "offset": "offset", "cluster": "groups"}
    options |= {option: data.eval(case[key]) for key, option in columns.items() if key in case}
    for factor, levels in case["factors"].items():
        data[factor] = pd.Categorical(data[factor], levels)
    groups = options.pop("groups", None)
    model = jaxlr.fit_formula(case["formula"], data, **options)
    inference = model.inference("model")

    def assert_matches(actual, expected):
        assert_allclose(np.ravel(actual), np.ravel(expected), rtol=1e-6)

    assert [n.replace("[T.", "").replace("]", "") for n in model.feature_names] == list(X)
    for key in ATTRIBUTES.keys() & results.keys():
        assert_matches(getattr(inference, ATTRIBUTES[key]), results[key])
    if "fitted_first5" in results:
        fitted = model.predict_proba(
            data[:5], offset=options["offset"][:5] if "offset" in case else None
        )
        assert_matches(
            fitted if model.family == "multinomial" else fitted[:, 1], results["fitted_first5"]
        )
    if "profile_ci95" in results:
        assert_matches(inference.conf_int(method="profile"), results["profile_ci95"])
    for kind in ("HC0", "HC1", "HC3"):
        if f"se_{kind}" in results:
            assert_matches(model.inference(kind.lower()).stderr, results[f"se_{kind}"])
    if groups is not None:
        clustered = jaxlr.fit_formula(case["formula"], data, groups=groups, **options)
        assert_matches(clustered.inference().stderr, results["se_cluster_HC0"])
    elif name == "ucb_frequency_weights":
        with pytest.raises(ValueError, match="counts"):
            model.inference()
    else:
        assert_matches(model.inference().stderr, results["se_HC1" if "offset" in case else "se"])
    for kind, expected in results.get("margins", {}).items():
        array_inference = jaxlr.fit(X, data.eval(case["response"])).inference()
        all_effects = [array_inference.marginal_effects(discrete=kind == "discrete")]
        for effects in all_effects + [inference.marginal_effects()] * (kind == "discrete"):
            assert_matches(effects.estimate, expected["effect"])
            assert_matches(effects.stderr, expected["se"])
