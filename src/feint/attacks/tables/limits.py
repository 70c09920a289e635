"""From a threat and a table to the space that is searched."""

from typing import Any

import numpy as np

from feint.attacks.tables.space import Space, rounded_down
from feint.core.errors import InputError
from feint.core.masks import Ball
from feint.core.threat import Bounds, Threat
from feint.core.threats.features import METRICS, OTHER_COLUMNS, Features
from feint.io.tables.dtypes import find_coarsest_dtype, find_float_dtypes, find_integer_ranges
from feint.io.tables.table import LARGEST, Table, find_column, listing

UNBOUNDED = (-LARGEST, LARGEST)


def is_table_threat(threat: Threat) -> bool:
    return isinstance(threat, Features) or (threat.norm in METRICS and threat.levels is None)


def as_features(threat: Threat, columns: int) -> Features:
    if not is_table_threat(threat):
        raise InputError(f"A table takes one of Linf, L2, L1 and Features, and not {threat}.")
    if isinstance(threat, Features):
        return threat
    assert isinstance(threat, Ball)
    threat.check((columns,))
    free = np.broadcast_to(True if threat.mask is None else threat.mask.on().numpy(), columns)
    return Features(threat.eps, threat.norm, frozen=np.flatnonzero(~free))


def space_of(threat: Features, table: Table, bounds: Bounds) -> Space:
    """It refuses limits that the rows themselves do not keep to."""
    names, values = table.names, table.values

    def place(name: str) -> int:
        if (at := find_column(name, names)) is None:
            raise InputError(f"The threat names {name!r}, which is no feature. The features are {listing(names, 40)}.")
        return at

    def each(pairs: Any, default: Any) -> list[Any]:
        given = {place(name): value for name, value in pairs if name != OTHER_COLUMNS}
        fallback = dict(pairs).get(OTHER_COLUMNS, default)
        return [given.get(at, fallback) for at in range(len(names))]

    def among(listed: tuple[str, ...]) -> np.ndarray:
        return np.array(each([(name, True) for name in listed], False))

    def refuse(wrong: np.ndarray, rule: str) -> None:
        for row, at in np.argwhere(wrong)[:1]:
            raise InputError(f"Row {row} of {table.origin} has {values[row, at]:.9g} for {names[at]!r}, {rule}.")

    groups = [sorted(set(map(place, group))) for group in threat.categorical if len(group) > 1]
    grouped = [at for group in groups for at in group]
    if len(set(grouped)) < len(grouped):
        raise InputError("A column is in two one-hot groups. Keep it in one.")
    single = among(tuple(group[0] for group in threat.categorical if len(group) == 1))
    single[[*table.texts, *table.choices]] = True
    categorical = single | np.isin(np.arange(len(names)), grouped)
    whole = among(threat.integer) & ~categorical
    refuse(whole & (values != values.round()), "which is to be an integer. Round it, or leave it out of integer")

    ends = np.array(each(threat.bounds, bounds), float)
    low, high = np.where(np.isnan(ends), UNBOUNDED, ends).clip(*UNBOUNDED).T
    slack = 2e-7 * np.maximum(1, np.abs(values, dtype=float))
    outside = ~categorical & ((values < low - slack) | (values > high + slack))
    refuse(outside, "which is outside its bounds. Widen them, or correct the row")
    # Inward to values that each column's type can hold.
    dtypes = np.array([dtype.char for dtype in find_float_dtypes(table)])
    dtypes[categorical] = values.dtype.char
    for code in np.unique(dtypes):
        mask = dtypes == code
        low[mask], high[mask] = -rounded_down(-low[mask], code), rounded_down(high[mask], code)
    for column, (minimum, maximum) in find_integer_ranges(table).items():
        if whole[column]:
            low[column], high[column] = max(low[column], minimum), min(high[column], maximum)
    low, high = np.where(whole, np.ceil(low), low), np.where(whole, np.floor(high), high)

    spreads = {"std": values.std(0, dtype=float), "range": np.ptp(values.astype(float), axis=0)}
    units = each(threat.scale, 1.0)
    scale = np.array(
        [(1 if categorical[at] else spreads[u][at]) if u in spreads else u for at, u in enumerate(units)], float
    )
    frozen = among(threat.frozen)
    for at in np.flatnonzero((scale == 0) & ~frozen & np.array([unit in spreads for unit in units]))[:1]:
        raise InputError(
            f"{names[at]!r} has one value in the data, and so no {units[at]}. Give it a scale, or freeze it."
        )
    scale[frozen] = 0

    columns = sorted(groups + [[at] for at in range(len(names)) if at not in grouped])
    options, scaled = {}, {place(name) for name, _ in threat.scale if name != OTHER_COLUMNS}
    for variable, group in enumerate(columns):
        held = values[:, group]
        if len(group) > 1:
            hot = np.isin(held, (0, 1)).all(1) & (held.sum(1) <= 1)
            refuse(~hot[:, None] & np.isin(np.arange(len(names)), group), "so its group is not one-hot. Correct either")
            # With a dropped column, zeros stand for its category.
            options[variable] = np.unique(np.r_[held, np.eye(len(group), dtype=held.dtype)], axis=0).astype(float)
            if len(given := {scale[at] for at in group if at in scaled} or {scale[group[0]]}) > 1:
                raise InputError(f"The one-hot group of {names[group[0]]!r} has several scales. Give it one.")
            scale[group] = 0 if frozen[group].any() else given.pop()
        elif categorical[group[0]]:
            known = range(len(table.texts[group[0]])) if group[0] in table.texts else table.choices.get(group[0], [])
            options[variable] = np.unique(np.r_[held[:, 0], known].astype(values.dtype))[:, None].astype(float)
        if variable in options:
            low[group], high[group], whole[group] = 0, len(options[variable]) - 1, True
    first = [group[0] for group in columns]
    return Space(
        columns,
        options,
        scale[first],
        low[first],
        high[first],
        whole[first],
        METRICS[threat.metric],
        values.dtype,
        dtypes[first],
        find_coarsest_dtype(table),
    )
