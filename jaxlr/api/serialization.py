"""The model file: a NumPy .npz archive of arrays and one JSON header, with no pickle."""

import json
import math
import zipfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from jaxlr.api.json_values import decode_value, encode_value
from jaxlr.core.families.base import ResponseType
from jaxlr.core.families.custom import Family
from jaxlr.core.families.registry import BINOMIAL, FAMILIES, get_family
from jaxlr.core.solution import Status
from jaxlr.formula.recipe import INTERCEPT, DesignSpec, Factor, VariableType
from jaxlr.host.atomic_file import open_atomic
from jaxlr.host.errors import format_items, format_value, require_extra
from jaxlr.host.family_probe import are_probes_equal, compute_family_probe
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.host.validation.frame_encoding import ColumnEncoding, FrameEncoding
lazy from jaxlr.formula.trust import find_code, find_exceeded_limit
lazy from jaxlr.formula.version1 import upgrade_design_spec

FORMAT, VERSION = "jaxlr model", 3
MAX_QUOTED_LENGTH = 200  # Of the file's content in an error message.

# Each table maps a key in the file, which never changes, to the name of a field.
_ARRAY_KEYS = {"coef": "coef", "intercept": "intercept", "cost_history": "cost_history"}
_MODEL_KEYS = {
    "family": "family",
    "feature_names": "feature_names",
    "classes": "classes",
    "aliased": "aliased",
    "has_intercept": "has_intercept",
    "penalised": "penalised",
    "firth": "firth",
    "dropped_rows": "dropped_rows",
    "has_offset": "has_offset",
}
_DESIGN_SPEC_KEYS = {
    "text": "text",
    "outcome": "outcome",
    "terms": "terms",
    "columns": "columns",
    "variables": "variables",
    "levels": "levels",
    "state": "state",
    "offset": "offset",
    "row_wise": "row_wise",
    "context": "context",
}
_VERSION_1_DESIGN_SPEC_KEYS = {"categories": "categories", "booleans": "booleans"}
_VARIABLE_TYPE_KEYS = {
    "kind": "kind",
    "is_categorical": "is_categorical",
    "is_ordered": "is_ordered",
    "categories": "categories",
    "unit": "unit",
    "timezone": "timezone",
}
_COLUMN_KEYS = {
    "name": "name",
    "levels": "levels",
    "has_reference": "has_reference",
    "allows_unseen": "allows_unseen",
}
_DAMAGE_ERRORS = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
)


def write_model(path: str | PathLike[str], fields: dict[str, Any]) -> None:
    # An older pickle lacks these fields.
    fields = {"has_offset": False, "thresholds": None, "_encoding": None} | fields
    arrays = {key: fields[name] for key, name in _ARRAY_KEYS.items()}
    # A jaxlr that lacks these members also lacks their families, and so refuses the file.
    if fields["thresholds"] is not None:
        arrays["thresholds"] = fields["thresholds"]
    if (family_probe := compute_family_probe(fields["family"])) is not None:
        arrays["family_probe"] = family_probe
    fields["family"] = get_family(fields["family"]).name
    header = {key: encode_value(fields[name]) for key, name in _MODEL_KEYS.items()}
    header |= {
        "format": FORMAT,
        "version": VERSION,
        "status": fields["status"].name,
        "formula": None if fields["_recipe"] is None else _encode_design_spec(fields["_recipe"]),
        "columns": _encode_columns(fields["_encoding"]),
    }
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with open_atomic(path) as file:
        np.savez(file, header=text, **arrays)


def read_model(
    path: str | PathLike[str], trusted: bool, context: Mapping[str, Any], family: Family | None
) -> dict[str, Any]:
    if not isinstance(family, Family | None):
        raise TypeError(
            f"family must be a jaxlr.Family or None, not {format_value(family)}. The file records "
            "a built-in family itself."
        )
    family_probe = None
    with Path(path).open("rb") as file, require_extra("formula"):
        try:
            archive = zipfile.ZipFile(file)
            header = json.loads(_read_member(archive, "header", "u").tobytes())
            if header["format"] != FORMAT:
                raise ValueError("its header names another format")
            refusal = _check_version(header["version"])
            if refusal is None:
                fields = _decode_fields(header, archive)
                is_custom = fields["family"] == Family.name
                family_probe = _read_member(archive, "family_probe", "f") if is_custom else None
                refusal = _check_design_spec(fields, trusted, context)
        except _DAMAGE_ERRORS as error:
            raise ValueError(
                f"{path} is not a jaxlr model, or is truncated or damaged "
                f"({repr(error)[:MAX_QUOTED_LENGTH]}). Pass a file that Model.save wrote."
            ) from error
    if refusal := refusal or _check_family(fields["family"], family_probe, family):
        raise ValueError(f"{path} {refusal}")
    fields["family"] = family or fields["family"]
    if (design_spec := fields["_recipe"]) is not None:
        fields["_recipe"] = design_spec._replace(
            context={name: context[name] for name in design_spec.context}
        )
    return fields


def _read_member(archive: zipfile.ZipFile, key: str, kind: str) -> Any:
    """Read one array. Only the bytes that the file has are allocated, whatever its header says."""
    assert archive.fp is not None
    file_size = archive.fp.seek(0, 2)
    if archive.getinfo(f"{key}.npy").compress_type != zipfile.ZIP_STORED:
        raise ValueError("it is compressed")  # It could decompress to any size.
    with archive.open(f"{key}.npy") as member:
        if np.lib.format.read_magic(member) != (1, 0):
            raise ValueError(f"its member {key} has an unknown layout")
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
        content = member.read(file_size)
    # An empty array could still claim a huge length on another axis.
    if dtype.kind != kind or math.prod(max(size, 1) for size in shape) > file_size:
        raise ValueError(f"its member {key} has the wrong type or shape")
    return (
        np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran_order else "C").copy()
    )


def _check_version(version: int) -> str | None:
    """Return the reason to refuse this format version, or None."""
    if version <= VERSION:
        return None
    return (
        f"has format version {version}, which is newer than this jaxlr's {VERSION}. Upgrade jaxlr."
    )


def _decode_fields(header: dict[str, Any], archive: zipfile.ZipFile) -> dict[str, Any]:
    formula = header["formula"]
    if header["version"] == 1:  # It records an offset only as a column of the formula.
        header.setdefault("has_offset", formula is not None and formula["offset"] is not None)
    fields = {name: decode_value(header[key]) for key, name in _MODEL_KEYS.items()}
    fields |= {
        name: np.asarray(_read_member(archive, key, "f"), np.float64)
        for key, name in _ARRAY_KEYS.items()
    }
    family_name, fields["thresholds"] = fields["family"], None
    if family_name != Family.name and family_name not in FAMILIES:
        raise ValueError(f"it has the unknown family {family_name!r}")
    response_type = (Family if family_name == Family.name else FAMILIES[family_name]).response_type
    if response_type == ResponseType.ORDINAL:
        fields["thresholds"] = np.asarray(_read_member(archive, "thresholds", "f"), np.float64)
    if not _are_fields_consistent(fields, response_type):
        raise ValueError("its members are inconsistent")
    intercept = fields["intercept"]
    return fields | {
        "intercept": intercept if intercept.ndim else float(intercept),
        "status": Status[header["status"]],
        "_recipe": None if formula is None else _decode_design_spec(formula, header["version"]),
        "_encoding": _decode_columns(header.get("columns"), fields["feature_names"]),
    }


def _encode_columns(encoding: FrameEncoding | None) -> list[dict[str, Any]] | None:
    if encoding is None:
        return None
    return [
        {key: encode_value(getattr(column, name)) for key, name in _COLUMN_KEYS.items()}
        for column in encoding.columns
    ]


def _decode_columns(columns: Any, feature_names: Any) -> FrameEncoding | None:
    if columns is None:
        return None
    encodings = [
        ColumnEncoding(**{name: decode_value(column[key]) for key, name in _COLUMN_KEYS.items()})
        for column in columns
    ]
    # The names are not compared: a level's text can depend on the version of pandas.
    if sum(column.coefficient_count for column in encodings) != len(feature_names):
        raise ValueError("its levels do not agree with its coefficients")
    return FrameEncoding(encodings, feature_names)


def _are_fields_consistent(fields: dict[str, Any], response_type: ResponseType) -> bool:
    classes, names, coef = fields["classes"], fields["feature_names"], fields["coef"]
    class_shape = (len(classes),) if response_type == ResponseType.NOMINAL else ()
    return (
        coef.shape[:-1] == fields["intercept"].shape == class_shape
        and (response_type != ResponseType.BINARY or len(classes) == 2)
        and (fields["thresholds"] is None or fields["thresholds"].shape == (len(classes) - 1,))
        and (not fields["firth"] or fields["family"] == BINOMIAL.name)
        and fields["cost_history"].ndim == 1
        and (names is None or len(names) == coef.shape[-1])
    )


def _check_family(name: str, saved_probe: FloatArray | None, family: Family | None) -> str | None:
    """Return the reason to refuse the `family` argument of `load`, or None."""
    if saved_probe is None:
        return None if family is None else f"has the built-in family {name!r}. Omit family."
    if family is None:
        return (
            "was fitted with a jaxlr.Family, whose functions are not saved, but family=None. Pass "
            "that Family as family=."
        )
    if not are_probes_equal(saved_probe, compute_family_probe(family)):
        return (
            "was fitted with a Family whose mean or loss has other values than those of the family "
            "argument. Pass the Family of the fit."
        )
    return None


def _encode_design_spec(design_spec: DesignSpec) -> dict[str, Any]:
    with require_extra("formula"):
        design_spec = upgrade_design_spec(design_spec)
    fields = design_spec._asdict() | {"context": list(design_spec.context)}
    encoded = {key: encode_value(fields[name]) for key, name in _DESIGN_SPEC_KEYS.items()}
    encoded["types"] = {
        variable: {
            key: encode_value(getattr(value, name)) for key, name in _VARIABLE_TYPE_KEYS.items()
        }
        for variable, value in (design_spec.types or {}).items()
    }
    return encoded


def _decode_design_spec(formula: dict[str, Any], version: int) -> DesignSpec:
    fields = {name: decode_value(formula[key]) for key, name in _DESIGN_SPEC_KEYS.items()}
    fields["terms"] = [[Factor(*map(str, factor)) for factor in term] for term in fields["terms"]]
    if version == 1:
        fields |= {
            name: decode_value(formula[key]) for key, name in _VERSION_1_DESIGN_SPEC_KEYS.items()
        }
        return upgrade_design_spec(DesignSpec(**fields))
    types = {
        variable: VariableType(
            **{name: decode_value(value[key]) for key, name in _VARIABLE_TYPE_KEYS.items()}
        )
        for variable, value in formula["types"].items()
    }
    return DesignSpec(**fields, categories={}, booleans=[], types=types)


def _check_design_spec(
    fields: dict[str, Any], trusted: bool, context: Mapping[str, Any]
) -> str | None:
    """Return the reason to refuse the formula, or None. Raise if it is inconsistent."""
    if (design_spec := fields["_recipe"]) is None:
        return None
    code = find_code(design_spec)
    if trusted is not True:
        remedy = "If you trust the file, pass trusted=True."
        if code:
            return f"has a formula that would run code: {str(code)[:MAX_QUOTED_LENGTH]}. {remedy}"
        if limit := find_exceeded_limit(design_spec):
            return f"has a formula that could take too much time or memory: {limit}. {remedy}"
    if absent := [name for name in design_spec.context if name not in context]:
        return f"has a formula that needs {format_items('name', absent)}. Pass context={{...}}."
    if not (
        design_spec.column_names == fields["feature_names"]
        and len(design_spec.columns) == sum(term != INTERCEPT for term in design_spec.terms)
        and list(design_spec.types) == design_spec.variables
        and all(isinstance(levels, list) for levels in design_spec.levels.values())
    ):
        raise ValueError("its formula does not agree with its other members")
    return None
