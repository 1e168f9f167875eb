"""Reading the rows and the offset of a prediction."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxlr.formula.recipe import DesignSpec
from jaxlr.host.errors import require_extra
from jaxlr.host.validation.arrays import check_aligned, read_offset
from jaxlr.host.validation.categories import encode_new_frame
from jaxlr.host.validation.features import FeatureMatrix, read_features
from jaxlr.host.validation.frame_encoding import FrameEncoding


def read_new_rows(
    spec: DesignSpec | None,
    names: list[Hashable] | None,
    X: Any,
    offset: Any,
    *,
    encoding: FrameEncoding | None = None,
    has_offset: bool = False,
    class_count: int = 0,
) -> tuple[FeatureMatrix, Any]:
    """Return the features and the offset to predict from, for a model with a formula or without.

    Args:
        has_offset: Whether the fit had an offset. If so, `offset` or the formula must supply one.
        class_count: The class count of a multinomial model, else 0. A scalar `offset` is
            broadcast to (row_count, class_count), or to (row_count,).
    """
    if offset is not None or spec is not None:
        check_aligned(X=X, offset=offset)
    if has_offset and offset is None and (spec is None or spec.offset is None):
        raise ValueError(
            "The model was fitted with an offset, but offset=None. Pass offset= with a value for "
            "each row, or offset=0 to predict without one."
        )
    if encoding is not None:
        features = encode_new_frame(X, encoding)
    elif spec is None:
        features = read_features(X, names)
    else:
        features, offset = _evaluate_formula(spec, X, offset)
    if offset is not None:
        offset = read_offset(offset)
        if offset.ndim == 0:
            class_shape = (class_count,) if class_count else ()
            offset = np.broadcast_to(offset, features.values.shape[:1] + class_shape)
    return features, offset


def _evaluate_formula(spec: DesignSpec, data: Any, offset: Any) -> tuple[FeatureMatrix, Any]:
    """Return X, and `offset` or else the offset that the formula defines."""
    with require_extra("formula"):
        from jaxlr.formula import frames
        from jaxlr.formula.design_matrix import build_design_matrix
        from jaxlr.formula.offset import compute_new_offset
        from jaxlr.formula.version1 import upgrade_design_spec

    table = frames.read_table(data, offset=offset)
    frame = frames.read_columns(table, spec.variables)
    offset = compute_new_offset(spec, table) if offset is None else offset
    return build_design_matrix(upgrade_design_spec(spec), frame), offset
