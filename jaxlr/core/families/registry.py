"""The built-in families by name, and validation of the `family` and `firth` arguments."""

from typing import Any

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.families.binomial import Binomial, FirthBinomial
from jaxlr.core.families.cloglog import ComplementaryLogLog
from jaxlr.core.families.gaussian import Gaussian
from jaxlr.core.families.multinomial import Multinomial
from jaxlr.core.families.ordinal import Ordinal
from jaxlr.core.families.poisson import Poisson
from jaxlr.core.families.probit import Probit

BINOMIAL = Binomial()
FAMILIES: dict[str, BaseFamily] = {
    family.name: family
    for family in (
        BINOMIAL,
        Multinomial(),
        Gaussian(),
        Probit(),
        ComplementaryLogLog(),
        Poisson(),
        Ordinal(),
    )
}


def get_family(family: Any) -> BaseFamily:
    """Return the family for a `family` argument, before it is specialized to any classes."""
    if isinstance(family, BaseFamily):
        return family
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(
            f"family={family!r} is not known. Use one of {list(FAMILIES)}, or a jaxlr.Family."
        )
    return FAMILIES[family]


def resolve_family(
    family: Any, class_count: int = 0, has_l1: bool = False, firth: bool = False
) -> BaseFamily:
    """Return the family that the solver uses. `check_firth` must have accepted `firth`."""
    return FirthBinomial() if firth else get_family(family).specialize(class_count, has_l1)


def check_firth(firth: Any, family: Any, is_penalized: bool) -> None:
    if firth not in (True, False):
        raise TypeError(f"firth must be True or False, not {firth!r}.")
    if firth and not (family := get_family(family)).supports_firth:
        raise ValueError(f"firth=True is for the binomial family, not {family.name!r}. Use l2 > 0.")
    if firth and is_penalized:
        raise ValueError(
            "firth=True cannot be combined with l2 or l1, or with bounds. Use one or the other."
        )
