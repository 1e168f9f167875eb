import io
import itertools
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxlr
from jaxlr.host.datasets import priority_sampling
from tests import analytic_reference, family_reference, ill_conditioned_problems
from tests.data import make_multiclass_data, make_well_conditioned_data

X, y = make_well_conditioned_data(0, 1000, 4)


class CountingSource:
    """Splits arrays at the row indices in `splits`, and counts the passes."""

    def __init__(self, *arrays, splits=(1, 1, 400, 777), failing_pass=None):
        self.arrays, self.splits, self.failing_pass, self.pass_count = (
            arrays,
            splits,
            failing_pass,
            0,
        )

    def __call__(self):
        self.pass_count += 1
        for start, end in itertools.pairwise([0, *self.splits, None]):
            yield tuple(array[start:end] for array in self.arrays)
            if self.pass_count == self.failing_pass:
                raise OSError("disk failure")


@given(
    st.integers(0, 10**6),
    st.lists(st.integers(0, 1000), max_size=6),
    st.sampled_from([make_well_conditioned_data, make_multiclass_data]),
    st.sampled_from([np.asarray, scipy.sparse.csr_array]),
)
def test_any_batch_boundaries_give_the_optimum(seed, splits, make_data, convert):
    X, y = make_data(seed, 1000)
    X, y, weights = X[np.argsort(y)], np.sort(y), np.random.default_rng(seed).integers(0, 9, 1000)
    model = jaxlr.fit_batches(
        CountingSource(convert(X), y, weights, splits=sorted(splits)), l2=seed % 2
    )
    assert (
        analytic_reference.compute_kkt_residual(model.theta, X, y, seed % 2, weights=weights) < 1e-7
    )


@pytest.mark.extended
def test_large_source_needs_few_passes_and_bounded_memory(monkeypatch):
    monkeypatch.setattr(priority_sampling, "_MAX_ROW_COUNT", 20_000)
    X, y = make_well_conditioned_data(1, 800_000, 12)
    source = CountingSource(X, y, splits=range(5000, 800_000, 5000))
    assert analytic_reference.compute_kkt_residual(jaxlr.fit_batches(source).theta, X, y) < 1e-7
    assert source.pass_count <= 8
    monkeypatch.setattr("jaxlr.host.datasets.streaming._PREFETCHED_BLOCK_COUNT", 1)
    tracemalloc.start()
    jaxlr.fit_batches(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3


def test_shuffled_frames_and_reused_buffer_give_the_optimum():
    frame, labels, buffer = (
        pd.DataFrame(X, columns=list("abcd")),
        np.where(y, "up", "down"),
        np.empty((100, 4)),
    )

    def make_shuffled_batches():
        for k, rows in enumerate(np.random.default_rng().permutation(1000).reshape(10, 100)):
            yield frame.iloc[rows, :: (-1) ** k], pd.Series(labels[rows], rows, "category")

    def make_overwritten_batches():
        for rows in np.arange(1000).reshape(10, 100):
            yield np.take(X, rows, axis=0, out=buffer), labels[rows]

    for source in (make_shuffled_batches, make_overwritten_batches):
        model = jaxlr.fit_batches(source)
        assert model.classes.tolist() == ["down", "up"]
        assert_allclose(model.theta, analytic_reference.compute_optimum(X, y), atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "cov"), [(np.arange(1000) % 3, "model"), (np.linspace(0.1, 2, 1000), None)]
)
def test_inference_matches_in_memory_fit(weights, cov):
    actual, expected = (
        jaxlr.fit_batches(CountingSource(X, y, weights)).inference(cov),
        jaxlr.fit(X, y, weights=weights).inference(cov),
    )
    assert actual.cov_type == expected.cov_type
    for name in ("stderr", "null_deviance", "bic", "df_residual"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-6)
    with pytest.raises(ValueError, match="all rows"):
        actual.marginal_effects()


@pytest.mark.parametrize(
    "make_data",
    [
        ill_conditioned_problems.make_large_mean_case,
        ill_conditioned_problems.make_extreme_outlier_case,
        ill_conditioned_problems.make_large_weights_case,
    ],
)
def test_ill_conditioned_data_match_in_memory_fit(make_data):
    case = make_data(0)
    weights = np.ones(len(case.y)) if case.sample_weight is None else case.sample_weight
    model, expected = (
        jaxlr.fit_batches(CountingSource(case.X, case.y, weights)),
        jaxlr.fit(case.X, case.y, weights=weights),
    )
    assert_allclose(model.predict_proba(case.X), expected.predict_proba(case.X), atol=1e-6)


@pytest.mark.parametrize("scale", [1e-308, 1e300])
def test_optimum_is_invariant_to_the_scale_of_weights_and_penalty(scale):
    weights = np.arange(1000) % 2 + 2.0
    model = jaxlr.fit_batches(CountingSource(X, y, scale * weights), l2=scale * 50)
    assert analytic_reference.compute_kkt_residual(model.theta, X, y, 50, weights=weights) < 1e-7


def test_aliasing_is_tested_on_all_batches():
    design = np.column_stack([X[:, :2], X[:, 0] + X[:, 1], np.arange(1000) >= 990])
    with pytest.warns(jaxlr.AliasingWarning):
        model = jaxlr.fit_batches(CountingSource(design, y))
    assert model.aliased == [2]
    assert_allclose(
        np.delete(model.theta, 3),
        analytic_reference.compute_optimum(design[:, [0, 1, 3]], y),
        atol=1e-5,
    )


def test_separation_is_tested_on_all_batches():
    design, rare_rows = X.copy(), np.flatnonzero(y)[[3, 250, -1]]
    design[:, 3] = np.isin(np.arange(1000), rare_rows)
    with pytest.raises(jaxlr.SeparationError, match="3 of 1000 rows") as caught:
        jaxlr.fit_batches(CountingSource(design, y))
    assert (caught.value.columns, caught.value.rows.tolist()) == ([3], rare_rows.tolist())
    split = X[:, 0] + X[:, 1] > 0
    with pytest.raises(jaxlr.SeparationError, match="Complete"):
        jaxlr.fit_batches(CountingSource(X, split))
    split[np.argsort(np.abs(X[:, 0] + X[:, 1]))[20:26]] ^= True
    assert (
        analytic_reference.compute_kkt_residual(
            jaxlr.fit_batches(CountingSource(X, split)).theta, X, split * 1.0
        )
        < 1e-8
    )


def make_changing_source(make_changed_batch):
    pass_counter = itertools.count()
    return lambda: [make_changed_batch() if next(pass_counter) >= 2 else (X, y)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter([(X, y)]), "must be a function"),
        ((lambda batches: lambda: batches)(iter([(X, y)])), "only once"),
        (make_changing_source(lambda: (X[1:], y[1:])), "changed between passes"),
        (make_changing_source(lambda: (X, y[::-1])), "changed between passes"),
        (make_changing_source(lambda: (X + 1e-5 * np.eye(1000, 4), y)), "changed between passes"),
        (make_changing_source(lambda: (X[:, 1:], y)), "same columns"),
        (lambda: [(X, y), (X[:, 1:], y)], "batch 1 .* same columns"),
        (lambda: [(X, y), (X * np.nan, y)], "batch 1 .* row 0, column 0"),
        (lambda: [X], "must yield"),
        (lambda: None, "returned None"),
        (lambda: [(X, np.eye(2)[y.astype(int)])], "one label for each row"),
        (lambda: [(X, pd.Categorical(y, [1.0, 0.0])), (X, y)], "order of the classes"),
        (lambda: [(X, y), (X, y + 0.5)], r"batch 1 .* value 1\.5 in row"),
        (list, "no rows"),
        (lambda: [(X, y * 0)], "one class"),
    ],
)
def test_invalid_source_raises(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxlr.fit_batches(source)


@pytest.mark.parametrize("part", ["X", "weights"])
@pytest.mark.parametrize("growth", [1, -1])
def test_changed_label_is_detected_at_any_scale_of_the_first_rows(part, growth):
    trend = np.exp(growth * np.linspace(0, 60, 1000))
    design = np.column_stack([X[:, :3], trend]) if part == "X" else X
    weights, pass_counter = trend if part == "weights" else np.ones(1000), itertools.count()

    def make_batches():
        labels = np.where((np.arange(1000) == 900) & (next(pass_counter) > 0), 1 - y, y)
        return [(design[rows], labels[rows], weights[rows]) for rows in np.s_[:100, 100:]]

    with pytest.raises(ValueError, match="changed between passes"):
        jaxlr.fit_batches(make_batches, l2=1)


def test_checksum_of_large_rows_is_independent_of_order():
    design, generator = X * np.where(np.arange(1000) % 7, 1, 1e5)[:, None], np.random.default_rng(0)

    def make_batches():
        return [(design[rows], y[rows]) for rows in np.split(generator.permutation(1000), 4)]

    assert (
        analytic_reference.compute_kkt_residual(jaxlr.fit_batches(make_batches).theta, design, y)
        < 1e-6
    )


def test_empty_frame_is_skipped():
    frame, empty = pd.DataFrame(X, columns=list("abcd")), pd.read_csv(io.StringIO("a,b,c,d,y"))
    model = jaxlr.fit_batches(lambda: [(empty[list("abcd")], empty["y"]), (frame, y)])
    assert_allclose(model.theta, analytic_reference.compute_optimum(X, y), atol=1e-6)


def test_checkpoint_resumes_only_the_same_fit(tmp_path):
    path, uninterrupted, resumed = (
        tmp_path / "checkpoint",
        CountingSource(X, y),
        CountingSource(X, y),
    )
    expected = jaxlr.fit_batches(uninterrupted)
    with pytest.raises(OSError, match="disk"):
        jaxlr.fit_batches(
            CountingSource(X, y, failing_pass=uninterrupted.pass_count - 1), checkpoint=path
        )
    content = path.read_bytes()
    for source, options, cause in [
        (CountingSource(X, 1 - y), {}, "data"),
        (resumed, {"l2": 1}, "l2"),
    ]:
        with pytest.raises(ValueError, match=f"other {cause}"):
            jaxlr.fit_batches(source, checkpoint=path, **options)
    assert path.read_bytes() == content
    resumed.pass_count = 0
    assert_allclose(jaxlr.fit_batches(resumed, checkpoint=path).theta, expected.theta, atol=1e-6)
    assert resumed.pass_count < uninterrupted.pass_count
    path.write_text("notes")
    with pytest.raises(ValueError, match="not a checkpoint"):
        jaxlr.fit_batches(resumed, checkpoint=path)


def test_checkpoint_of_another_custom_family_is_refused(tmp_path):
    path, positive_y = tmp_path / "checkpoint", np.exp(X[:, 0] + y)
    source = CountingSource(X, positive_y)
    model = jaxlr.fit_batches(source, family=family_reference.GAMMA, checkpoint=path)
    design = analytic_reference.add_intercept_column(X)
    assert_allclose((1 - positive_y / model.predict(X)) @ design / 1000, 0, atol=1e-6)
    first_pass_count, source.pass_count = source.pass_count, 0
    jaxlr.fit_batches(source, family=family_reference.GAMMA, checkpoint=path)
    assert source.pass_count < first_pass_count
    other_family = jaxlr.Family(loss=lambda z, y: jnp.exp(z) - y * z, mean=jnp.exp)
    with pytest.raises(ValueError, match="other family functions"):
        jaxlr.fit_batches(source, family=other_family, checkpoint=path)


@pytest.mark.extended
def test_ordinal_batches_that_lack_classes_resume_from_a_checkpoint(tmp_path):
    codes = np.sort(np.arange(1000) % 3)
    labels = pd.Categorical.from_codes(codes, ["low", "medium", "high"], ordered=True)
    design, path = X + 0.3 * codes[:, None], tmp_path / "checkpoint"
    for _ in range(2):
        model = jaxlr.fit_batches(CountingSource(design, labels), family="ordinal", checkpoint=path)
        assert model.classes.tolist() == ["low", "medium", "high"]
        expected = OrderedModel(codes, design, distr="logit")
        increments = np.append(model.thresholds[0], np.log(np.diff(model.thresholds)))
        assert_allclose(expected.score(np.append(model.coef, increments)) / 1000, 0, atol=1e-6)


def test_ordered_batches_with_disjoint_levels_have_no_order():
    batches = [(X[:1], pd.Categorical([label], ordered=True)) for label in ("low", "high")]
    with pytest.raises(ValueError, match="no stated order"):
        jaxlr.fit_batches(lambda: batches, family="ordinal")


def test_negative_count_is_located_in_its_batch():
    with pytest.raises(ValueError, match=r"batch 1 .* negative in row 7 \(-2\)"):
        jaxlr.fit_batches(lambda: [(X, y), (X, -2 * (np.arange(1000) == 7))], family="poisson")


def test_version_1_checkpoint_is_resumed(tmp_path):
    path, uninterrupted, resumed = (
        tmp_path / "checkpoint",
        CountingSource(X, y),
        CountingSource(X, y),
    )
    path.write_bytes(Path(__file__).with_name("checkpoint1.json").read_bytes())
    jaxlr.fit_batches(uninterrupted)
    model = jaxlr.fit_batches(resumed, checkpoint=path)
    assert_allclose(model.theta, analytic_reference.compute_optimum(X, y), atol=1e-6)
    assert resumed.pass_count < uninterrupted.pass_count


def test_other_sources_and_boundaries_share_the_program(traces, capsys):
    first = jaxlr.fit_batches(CountingSource(X, y))
    second = jaxlr.fit_batches(CountingSource(X, y, splits=(5, 6, 90)), progress=True)
    assert len(traces) == 1
    assert_array_equal(first.theta, second.theta)
    assert "pass 2" in capsys.readouterr().err
