"""A table's column of times: the order of its rows, and what a clock on the wall showed."""

import re
import warnings
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.table import ISO, without_offset
from marl_wm_envs.data.tables.cells import Cells

DAY = 86_400.0
CLOCKS, WHOLE_DATE = ("%H:%M", "%H:%M:%S"), r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"


class Times(NamedTuple):
    """Both arrays are [rows]. Timestamps are in seconds."""

    instants: np.ndarray
    local: np.ndarray | None = None  # None if the times are plain numbers
    zone: str | None = None
    form: str | None = None

    @classmethod
    def read(cls, cells: Cells, name: str, zone: str | None, form: str | None) -> Self:
        """Without a `zone`, the time of day is as it is written."""
        column = cells.table[name]
        if zone is None and isinstance(column.dtype, pd.DatetimeTZDtype):
            zone = getattr(column.dtype.tz, "key", None) or getattr(column.dtype.tz, "zone", None)
        if (empty := column.isna().to_numpy()).any():
            raise cells.error(empty.argmax(), name, "the time is missing. Fill it, or delete the row")
        if pd.api.types.is_timedelta64_dtype(column):
            return cls(column.dt.total_seconds().to_numpy())
        codes, texts = cells.distinct(name)
        form = re.sub(r"\s?%[zZ]$", "", form) if form else "%Y%m%d" if texts.str.fullmatch(WHOLE_DATE).all() else None
        if form is None and texts.str.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?").mean() > 0.5:
            if np.isnan(numbers := cells.numbers(name)).any():
                raise cells.error(np.isnan(numbers).argmax(), name, "the time is missing")
            return cls(numbers)

        def refuse(bad: pd.Series, cause: str) -> None:
            if (rows := np.append(bad.to_numpy(bool), True)[codes]).any():
                raise cells.error(rows.argmax(), name, f"{column.iloc[rows.argmax()]!r} {cause}")

        written, offsets = map(pd.Series, zip(*map(without_offset, texts), strict=True))
        readings = {each: _parsed(written, each) for each in ([form] if form else _forms(str(written[0])))}
        form, local = min(readings.items(), key=lambda reading: reading[1].isna().sum())
        refuse(local.isna(), "is not a time like the others. Write it as 2024-12-31 13:45, or pass time_format")
        for other in (other for other in readings.values() if other.notna().all()):
            refuse(other != local, "may have the day or the month first. Pass time_format, such as '%d/%m/%Y %H:%M'")
        if offsets.notna().any():
            refuse(offsets.isna(), "has no time zone, and other rows have one")
            instants = local - pd.to_timedelta(offsets, "s")
            local = instants.dt.tz_convert(_zone(zone)).dt.tz_localize(None) if zone else local
        elif zone:
            instants = local.dt.tz_localize(None).dt.tz_localize(_zone(zone), ambiguous="NaT", nonexistent="NaT")
            refuse(
                instants.isna(), f"came twice or never in {zone}, when the clocks changed. Add offsets, as in +01:00"
            )
        else:
            instants = local
        return cls(_seconds(instants)[codes], _seconds(local)[codes], zone, None if form == ISO else form)


def _forms(example: str) -> list[str]:
    """The ways in which times like the `example` may be meant."""
    if example[:4].isdigit():
        return [ISO]
    with warnings.catch_warnings(action="ignore"):  # that the other order fits
        guesses = [guess_datetime_format(example, dayfirst=first) for first in (True, False)]
    return list(dict.fromkeys([*filter(None, guesses), *CLOCKS]))


def _parsed(texts: pd.Series, form: str) -> pd.Series:
    try:
        return pd.to_datetime(texts, format=form, utc=True, errors="coerce")
    except ValueError as error:
        raise ConfigError(f"time_format {form!r} cannot be used: {error}") from error


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ConfigError(f"zone must be a name such as 'Europe/Berlin', not {name!r}") from error


def _seconds(times: pd.Series) -> np.ndarray:
    naive = times.dt.tz_convert(None) if times.dt.tz is not None else times
    return (naive - pd.Timestamp(0)).dt.total_seconds().to_numpy()
