"""Every supported container for X and y, and invalid arguments."""

import datetime
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxlr
from jaxlr.host.validation.arrays import check_aligned
from jaxlr.host.validation.features import read_features
from tests import analytic_reference
from tests.data import get_theta, make_well_conditioned_data

NAMES = ["a", "b", "c", "flag"]


def make_integer_data(row_count):
    X, y = make_well_conditioned_data(0, row_count)
    X = np.round(4 * X)
    X[:, 3] = X[:, 3] > 0
    return X, y


X, y = make_integer_data(300)
THETA = analytic_reference.compute_optimum(X, y)


def make_frame(X):
    return pd.DataFrame(X, columns=NAMES)


def make_mixed_frame(X):
    return make_frame(X).astype({"a": "int16", "b": "float32", "flag": bool})


def make_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def make_misaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(X.shape)


CONVERTERS = {
    "list": np.ndarray.tolist,
    "int8": lambda X: X.astype(np.int8),
    "float16": lambda X: X.astype(np.float16),
    "float32": lambda X: X.astype(np.float32),
    "longdouble": lambda X: X.astype(np.longdouble),
    "big-endian": lambda X: X.astype(">f8"),
    "fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only": make_read_only,
    "misaligned": make_misaligned,
    "masked, with no mask": np.ma.array,
    "jax": jnp.asarray,
    "bfloat16": lambda X: jnp.asarray(X, jnp.bfloat16),
    "pandas": make_frame,
    "pandas, unnamed": pd.DataFrame,
    "pandas, mixed": make_mixed_frame,
    "pandas, nullable": lambda X: make_mixed_frame(X).convert_dtypes(),
    "pandas, Float64": lambda X: make_frame(X).astype("Float64"),
    "pandas, arrow": lambda X: make_mixed_frame(X).convert_dtypes(dtype_backend="pyarrow"),
    "pandas, sparse": lambda X: make_frame(X).astype({"flag": pd.SparseDtype(float, 0)}),
    "pandas, decimal": lambda X: make_frame(X).assign(a=[Decimal(v) for v in X[:, 0]]),
    "polars": lambda X: pl.DataFrame(X, schema=NAMES),
    "polars, mixed": lambda X: pl.from_pandas(make_mixed_frame(X)).cast({"c": pl.Decimal(9, 2)}),
    "arrow": lambda X: pa.Table.from_pandas(make_mixed_frame(X)),
}


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
@pytest.mark.parametrize("row_count", [300, 70_000])
def test_each_container_of_x_gives_the_optimum(convert, row_count):
    X, y = make_integer_data(row_count)
    model, theta = jaxlr.fit(convert(X), y), analytic_reference.compute_optimum(X, y)
    assert_allclose(get_theta(model), theta, atol=1e-6)
    assert_allclose(
        model.decision_function(convert(X)), model.intercept + X @ model.coef, atol=1e-12
    )


def test_boolean_memory_mapped_x_gives_the_optimum(tmp_path):
    X, y = make_integer_data(70_000)
    np.save(tmp_path / "X.npy", X > 0)
    model = jaxlr.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    assert_allclose(get_theta(model), analytic_reference.compute_optimum(X > 0, y), atol=1e-6)


def make_labels(negative, positive):
    return np.where(y == 1, positive, negative)


LEVELS = ["unused", "low", "high"]
ORDERED = pa.array(pd.Categorical(make_labels("low", "high"), LEVELS, ordered=True))
ARROW_BACKED = pd.Series(pd.arrays.ArrowExtensionArray(ORDERED))
LABELS = {
    "arrow-backed series": (ARROW_BACKED, ["low", "high"]),
    "arrow-backed array": (ARROW_BACKED.array, ["low", "high"]),
    "arrow-backed index": (pd.Index(ARROW_BACKED), ["low", "high"]),
    "arrow-backed frame": (ARROW_BACKED.to_frame(), ["low", "high"]),
    "arrow table with index": (
        pa.Table.from_pandas(ARROW_BACKED.to_frame("y"), preserve_index=True),
        ["low", "high"],
    ),
    "polars enum as arrow": (
        pl.Series(make_labels("low", "high"), dtype=pl.Enum(LEVELS)).to_arrow(),
        ["low", "high"],
    ),
    "0/1": (y.astype(int), [0, 1]),
    "-1/1": (make_labels(-1.0, 1.0), [-1, 1]),
    "1/2": (make_labels(1, 2), [1, 2]),
    "bool": (y == 1, [False, True]),
    "text": (make_labels("no", "yes"), ["no", "yes"]),
    "NumPy 2 text": (make_labels("no", "yes").astype(np.dtypes.StringDType()), ["no", "yes"]),
    "list": (make_labels("no", "yes").tolist(), ["no", "yes"]),
    "column": (y[:, None], [0, 1]),
    "objects": (y.astype(object), [0, 1]),
    "jax": (jnp.asarray(y), [0, 1]),
    "pandas text": (pd.Series(make_labels("no", "yes")), ["no", "yes"]),
    "pandas boolean": (pd.Series(y == 1, dtype="boolean"), [False, True]),
    "pandas Int64": (pd.Series(y, dtype="Int64"), [0, 1]),
    "pandas frame": (pd.DataFrame({"y": y}), [0, 1]),
    "categorical": (pd.Categorical(make_labels("low", "high"), LEVELS), ["low", "high"]),
    "categorical series": (pd.Series(pd.Categorical(make_labels(1, 0), [1, 0])), [1, 0]),
    "polars text": (pl.Series(make_labels("no", "yes")), ["no", "yes"]),
    "polars enum": (pl.Series(make_labels("low", "high"), dtype=pl.Enum(LEVELS)), ["low", "high"]),
    "polars categorical": (
        pl.Series(make_labels("no", "yes"), dtype=pl.Categorical),
        ["no", "yes"],
    ),
    "arrow": (pa.array(y == 1), [False, True]),
    "arrow chunks": (pa.chunked_array([make_labels("no", "yes")]), ["no", "yes"]),
    "arrow ordered": (
        pa.array(pd.Categorical(make_labels("low", "high"), LEVELS, ordered=True)),
        ["low", "high"],
    ),
}


@pytest.mark.parametrize(("labels", "classes"), LABELS.values(), ids=LABELS)
def test_each_container_of_y_gives_the_optimum_and_classes(labels, classes):
    model = jaxlr.fit(X, labels)
    assert_allclose(get_theta(model), THETA, atol=1e-10)
    assert model.classes.tolist() == classes
    assert_array_equal(
        model.predict(X),
        np.where(analytic_reference.add_intercept_column(X) @ THETA > 0, *classes[::-1]),
    )


@pytest.mark.parametrize(
    "convert", [lambda df: df, pl.from_pandas, pa.Table.from_pandas, pa.RecordBatch.from_pandas]
)
def test_columns_are_matched_by_name(convert):
    model = jaxlr.fit(convert(make_frame(X)), y)
    assert model.feature_names == NAMES
    shuffled = make_frame(X)[NAMES[::-1]].assign(note="ignored")
    assert_allclose(model.predict_proba(convert(shuffled)), model.predict_proba(X))
    with pytest.raises(ValueError, match="lacks column 'b'"):
        model.predict(convert(shuffled.drop(columns="b")))


@pytest.mark.parametrize("name", ["y", "weights", "offset"])
def test_pandas_indexes_must_agree(name):
    arguments = {"y": pd.Series(y), name: pd.Series(y)[::-1]}
    with pytest.raises(ValueError, match=f"indexes of X and {name} differ"):
        jaxlr.fit(make_frame(X), **arguments)


@pytest.mark.parametrize("name", ["l2", "init"])
def test_labeled_parameters_must_agree_with_the_columns(name):
    with pytest.raises(ValueError, match=f"index of {name}"):
        jaxlr.fit(make_frame(X), y, intercept=False, **{name: pd.Series(1.0, NAMES[::-1])})
    assert jaxlr.fit(make_frame(X), y, intercept=False, **{name: pd.Series(0.1, NAMES)}).converged


def test_decimal_y_is_read_as_proportions():
    proportions = make_labels(0.25, 0.75)
    for values in (
        [Decimal(share) for share in proportions],
        pl.Series(proportions).cast(pl.Decimal(3, 2)),
    ):
        assert_allclose(
            get_theta(jaxlr.fit(X, values)),
            analytic_reference.compute_optimum(X, proportions),
            atol=1e-10,
        )


def replace_entry(values, value, dtype=object):
    values = np.array(values, dtype)
    values[(7, 1)[: values.ndim]] = value
    return values


MISSING_VALUES = {
    "None": (replace_entry(X, None).tolist(), "1"),
    "masked": (np.ma.masked_invalid(replace_entry(X, np.nan, float)), "1"),
    "masked rows": (list(np.ma.array(X, mask=replace_entry(0 * X, 1, bool))), "1"),
    "masked integers": (np.ma.array(X.astype(int), mask=replace_entry(0 * X, 1, bool)), "1"),
    "pd.NA": (make_frame(replace_entry(X, pd.NA)), "'b'"),
    "Int64": (make_frame(replace_entry(X, None)).astype("Int64"), "'b'"),
    "boolean": (make_frame(replace_entry(X > 0, None)).astype("boolean"), "'b'"),
    "arrow dtype": (make_frame(replace_entry(X, None)).astype("double[pyarrow]"), "'b'"),
    "polars null": (pl.from_pandas(make_frame(replace_entry(X, None)).astype("Int64")), "'b'"),
    "arrow null": (pa.Table.from_pandas(make_frame(replace_entry(X > 0, None))), "'b'"),
}


@pytest.mark.parametrize(("values", "column"), MISSING_VALUES.values(), ids=MISSING_VALUES)
def test_each_kind_of_missing_value_is_located(values, column):
    for call in (lambda: jaxlr.fit(values, y), lambda: jaxlr.fit(X, y).predict(values)):
        with pytest.raises(ValueError, match=f"missing value.* row 7, column {column}. Fill in"):
            call()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row_count", [300, 70_000])
@pytest.mark.parametrize("l2", [0, 1])
def test_nonfinite_value_in_any_row_is_located(value, row_count, l2):
    X, y = make_integer_data(row_count)
    for row in (0, row_count // 2, row_count - 1):
        invalid_X = X.copy()
        invalid_X[row, 2] = value
        for weights in (None, np.arange(row_count) != row):
            with pytest.raises(ValueError, match=f"row {row}, column 2"):
                jaxlr.fit(invalid_X, y, l2=l2, weights=weights)


@pytest.mark.parametrize("convert", [lambda df: df, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize(
    "column",
    ["7", pd.Timestamp(2020, 1, 1), datetime.date(2020, 1, 1)],
    ids=["text", "timestamp", "date"],
)
def test_text_or_date_column_is_named_in_the_error(convert, column):
    with pytest.raises(TypeError, match=r"column 'b'.*Convert it to numbers"):
        jaxlr.fit(convert(make_frame(X).assign(b=column)), y)


INVALID_ARGUMENTS = [
    ({"X": X[:, 0]}, r"X must have shape.*reshape"),
    ({"X": X[:0], "y": y[:0]}, "no rows"),
    ({"X": [[1, 2], [3]]}, "different lengths"),
    ({"X": X + 1j}, "complex"),
    ({"X": replace_entry(X, "seven").tolist()}, "row 7, column 1 holds 'seven'"),
    ({"y": scipy.sparse.csr_array(y[:, None])}, "sparse"),
    ({"X": pl.DataFrame(X).lazy()}, "collect"),
    ({"X": pd.DataFrame(X, columns=list("aabc"))}, "repeats a column name"),
    ({"y": y[1:]}, r"y must have shape \(300,\)"),
    ({"y": np.ones(300)}, "one class"),
    ({"y": np.full(300, 2)}, "one class"),
    ({"y": ["no"] * 300}, "one class"),
    ({"weights": y}, "one class.*positive weight"),
    ({"y": replace_entry(y, 2, int), "family": "binomial"}, "3 classes"),
    ({"y": replace_entry(make_labels("a", "b"), "c"), "family": "binomial"}, "3 classes"),
    ({"y": np.arange(len(y))}, "identifier"),
    ({"y": X[:, 0] + 0.5}, 'continuous.*family="gaussian"'),
    ({"y": replace_entry(make_labels("a", "a"), 1)}, "mixes types"),
    ({"y": replace_entry(y, np.nan, float)}, "y has a missing.*row 7"),
    ({"y": replace_entry(make_labels("a", "a"), np.nan).tolist()}, "y has a missing.*row 7"),
    ({"y": pd.Series(replace_entry(y == 1, None), dtype="boolean")}, "y has a missing.*row 7"),
    ({"y": pd.Categorical(replace_entry(y, None))}, "y has a missing.*row 7"),
    (
        {"y": pl.Series(replace_entry(make_labels("a", "b"), None).tolist())},
        "y has a missing.*row 7",
    ),
    ({"y": replace_entry(make_labels("a", "b"), np.ma.masked)}, "y has a missing.*row 7"),
    ({"y": np.ma.array(make_labels("a", "b"), mask=np.arange(300) == 7)}, "y has a missing.*row 7"),
    ({"y": ORDERED.take(pa.array(replace_entry(range(300), None)))}, "y has a missing.*row 7"),
    ({"y": ARROW_BACKED.mask(np.arange(300) == 7)}, "y has a missing.*row 7"),
    (
        {"y": pa.chunked_array([ORDERED.take(pa.array(replace_entry(range(300), None)))])},
        "y has a missing.*row 7",
    ),
    (
        {"y": pa.table({"y": ORDERED.take(pa.array(replace_entry(range(300), None)))})},
        "y has a missing.*row 7",
    ),
    ({"weights": np.ma.array(y + 1, mask=np.arange(300) == 7)}, "weights has a missing.*7"),
    ({"y": replace_entry(make_labels("no", "yes"), "")}, "blank label.*row 7"),
    ({"y": pl.Series(make_labels(" \t", "yes"))}, "blank label"),
    ({"y": replace_entry(make_labels("no", "yes"), "yes ")}, "'yes' and 'yes '.*case or spaces"),
    ({"y": pd.Categorical(replace_entry(make_labels("no", "yes"), "Yes"))}, "'Yes' and 'yes'"),
    ({"y": make_labels(b"no", b"NO")}, "b'NO' and b'no'"),
    ({"y": make_labels("a", "b"), "family": "gaussian"}, "y holds text"),
    ({"weights": replace_entry(y + 1, -1)}, "weights is negative at position 7"),
    ({"weights": 0 * y}, "weights sum to 0"),
    ({"offset": replace_entry(y, np.inf)}, "offset has an infinite.*position 7"),
    ({"l2": -1}, "l2 is negative"),
    ({"l2": np.nan}, "l2 has a missing"),
    ({"l2": [1, 2]}, "l2 has shape"),
    ({"init": np.zeros(4)}, r"init must have shape \(5,\)"),
    ({"intercept": "no"}, "intercept must"),
    ({"tol": -1}, "tol must"),
    ({"max_steps": 2.5}, "max_steps must"),
    ({"family": "gamma"}, "family="),
    ({"method": "adam"}, "method="),
]


@pytest.mark.parametrize(
    ("changes", "message"), INVALID_ARGUMENTS, ids=[message for _, message in INVALID_ARGUMENTS]
)
def test_invalid_argument_raises(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxlr.fit(**{"X": X, "y": y} | changes)


def test_traced_argument_raises_and_suggests_solve():
    with pytest.raises(TypeError, match=r"jaxlr\.solve"):
        jax.jit(lambda X: jaxlr.fit(X, y))(X)


def test_invalid_prediction_argument_raises():
    model, gaussian_model = jaxlr.fit(X, y), jaxlr.fit(X, y, family="gaussian")
    for call, message in [
        (lambda: model.predict(X[0]), r"shape \(rows, 4\)"),
        (lambda: model.predict(X, threshold=2), "threshold"),
        (lambda: model.predict(X, offset=y[1:]), "offset must have shape"),
        (lambda: gaussian_model.predict(X, threshold=0.3), "threshold"),
        (lambda: gaussian_model.predict_proba(X), "no probabilities"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("row_count", [300, 70_000])
def test_argument_arrays_are_not_modified(row_count):
    X, y = make_integer_data(row_count)
    arguments = {
        "X": X,
        "y": y,
        "weights": y + 1,
        "offset": y / 9,
        "l2": np.ones(4),
        "init": np.zeros(5),
    }
    copies = {name: values.copy() for name, values in arguments.items()}
    jaxlr.fit(**arguments).predict_proba(X, offset=arguments["offset"])
    for name, values in arguments.items():
        assert_array_equal(values, copies[name])
        assert values.flags.writeable


def make_ordered_chunk(labels, levels):
    return pa.array(pd.Categorical(labels, levels, ordered=True))


def test_level_order_is_merged_across_arrow_chunks():
    rows = np.argsort(-y, kind="stable")
    labels = make_labels("well", "ill")[rows]
    first_chunk = make_ordered_chunk(labels[:5], ["ill"])
    chunks = [first_chunk, make_ordered_chunk(labels[5:], ["well", "ill"])]
    assert_allclose(jaxlr.fit(X[rows], pa.chunked_array(chunks)).theta, THETA, atol=1e-10)
    chunks[0] = make_ordered_chunk(labels[:5], ["ill", "well"])
    with pytest.raises(ValueError, match="conflicting"):
        jaxlr.fit(X[rows], pa.chunked_array(chunks))


def test_blank_label_of_zero_weight_is_ignored():
    weights = np.arange(len(y)) != 7
    model = jaxlr.fit(X, replace_entry(make_labels("no", "yes"), ""), weights=weights)
    assert_allclose(
        model.theta, analytic_reference.compute_optimum(X[weights], y[weights]), atol=1e-10
    )


def test_series_in_a_mapping_must_be_aligned():
    with pytest.raises(ValueError, match=r"indexes of data\['y'\] and weights differ"):
        check_aligned(data={"x": X[:, 0], "y": pd.Series(y)}, weights=pd.Series(y)[::-1])


def test_offset_columns_must_be_in_class_order():
    labels = np.array(list("abc"))[np.arange(len(y)) % 3]
    with pytest.raises(ValueError, match="columns of offset"):
        jaxlr.fit(X, labels, offset=pd.DataFrame(X[:, :3], columns=list("cab")))


@pytest.mark.parametrize("index_name", [None, "id"])
def test_stored_pandas_index_is_not_a_predictor(index_name):
    table = pa.Table.from_pandas(make_frame(X).rename_axis(index_name), preserve_index=True)
    for data in [table, *table.to_batches()] + [pl.from_arrow(table)] * (index_name is None):
        model = jaxlr.fit(data, y)
        assert model.feature_names == NAMES
        assert_allclose(model.theta, THETA, atol=1e-10)
        assert_array_equal(model.predict(data), model.predict(X))


@pytest.mark.parametrize("dtype", [bool, np.int8, float])
def test_sparse_duplicate_entries_match_dense(dtype):
    indices = np.random.default_rng(0).integers(0, 4, 3 * len(y))
    parts = np.ones(len(indices), dtype), indices, np.arange(0, len(indices) + 1, 3)
    sparse = scipy.sparse.csr_array(parts, (len(y), 4))
    expected = analytic_reference.compute_optimum(sparse.toarray().astype(float), y, 1.0)
    assert_allclose(jaxlr.fit(sparse, y, l2=1.0).theta, expected, atol=1e-6)
    assert sparse.nnz == len(indices)


def test_sparse_frame_of_floats_and_indicators_stays_sparse():
    data = make_mixed_frame(X)
    data = data.astype({k: pd.SparseDtype(t, t.type(0)) for k, t in data.dtypes.items()})
    assert scipy.sparse.issparse(read_features(data).values)
    assert_allclose(jaxlr.fit(data, y).theta, THETA, atol=1e-6)
    data["c"] = pd.arrays.SparseArray(replace_entry(X[:, 2], np.nan, float), fill_value=0)
    with pytest.raises(ValueError, match="row 7, column 'c'"):
        jaxlr.fit(data, y)


@given(
    exponent=st.sampled_from([-1070, -1023, -600, 600, 1018]) | st.integers(-1070, 1018),
    l2=st.sampled_from([0.0, 8.0]),
)
def test_fit_is_invariant_to_common_scale_of_weights_and_penalty(exponent, l2):
    weights = 2.0 + np.arange(len(y)) % 2
    model = jaxlr.fit(X, y, weights=np.ldexp(weights, exponent), l2=np.ldexp(l2, exponent))
    assert_allclose(
        model.theta, analytic_reference.compute_optimum(X, y, l2, weights=weights), atol=1e-6
    )


@pytest.mark.parametrize("scale", [1e-318, 1e-308])
def test_unit_penalty_dominates_subnormal_weights(scale):
    model = jaxlr.fit(X, y, weights=np.full(len(y), scale), l2=1.0)
    assert_allclose(model.predict_proba(X)[:, 1], y.mean(), atol=1e-6)


SECRETS = [f"secret{index}" for index in range(len(y))]


@pytest.mark.parametrize(
    "changes",
    [
        {"X": {"a": SECRETS}},
        {"X": set(SECRETS)},
        {"X": pd.DataFrame({"a": [SECRETS] * len(y)})},
        {"X": pl.DataFrame({"a": pl.Series([SECRETS] * len(y), dtype=pl.List(pl.Enum(SECRETS)))})},
        {"y": SECRETS},
        {"y": [*SECRETS[1:], 0]},
        {"y": pd.Series([SECRETS] * len(y))},
        {"weights": dict.fromkeys(SECRETS, 1).keys()},
        {"tol": SECRETS},
    ],
)
def test_error_message_holds_few_data_values(changes):
    with pytest.raises((TypeError, ValueError)) as caught:
        jaxlr.fit(**{"X": X, "y": y} | changes)
    assert str(caught.value).startswith(next(iter(changes)))
    assert str(caught.value).count("secret") <= 8
