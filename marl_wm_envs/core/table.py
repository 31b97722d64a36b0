"""How the columns of a table stand in observations and actions, in both directions."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta, timezone
from functools import cached_property
from typing import Any, Literal
from zoneinfo import ZoneInfo

import numpy as np

from marl_wm_envs.core.errors import ActionError, DataError

TIME_OF_DAY, DAY_OF_WEEK = "time of day", "day of week"
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat"})
NO_NUMBER = NO_VALUE | {"none", "-"}
OFFSET, ISO = re.compile(r"(?<=[\dM])\s?(?:Z|UTC|([-+])(\d\d):?(\d\d)?)$"), "ISO8601"
TRUTHS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Column:
    """A number is one feature, a text is one for each category, and an hour is a point on a circle.

    A missing number is written as `code`: a value near the column's mean that no row holds. A policy then acts on a
    usual reading, while a model can tell that there was none.
    """

    name: str
    kind: Literal["number", "text", "hour"] = "number"
    levels: tuple[Any, ...] = ()  # a text's categories, with None if some are missing, or an action's whole numbers
    code: float | None = None
    exogenous: bool = False

    @cached_property
    def features(self) -> tuple[str, ...]:
        if self.kind == "text":
            return tuple(f"{self.name} {'is missing' if level is None else f'= {level}'}" for level in self.levels)
        return (self.name,) if self.kind == "number" else (f"{self.name} (sine)", f"{self.name} (cosine)")

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """[rows, features] from `values` [rows]: floats with NaN, or a text's indices of levels with -1."""
        if self.kind == "text":
            missing = self.levels.index(None) if None in self.levels else -1
            return np.where(values < 0, missing, values)[:, None] == np.arange(len(self.levels))
        if self.kind == "hour":
            return np.stack([wave(values * np.pi / 12) for wave in (np.sin, np.cos)], 1).round(9)
        return np.where(np.isnan(values), np.nan if self.code is None else self.code, values)[:, None]

    def decoded(self, features: np.ndarray) -> Any:
        """One value from its [features]."""
        if self.kind == "text":
            level = self.levels[features.argmax()] if features.any() else None
            return math.nan if level is None else level
        if self.kind == "hour":
            return round(math.atan2(*features.tolist()) * 43200 / math.pi) % 86400 / 3600
        # Through its shortest spelling, so that 0.3 comes back as 0.3 and not as float32's nearest number.
        return math.nan if float(features[0]) == self.code else float(str(features[0]))

    def read(self, value: Any, decimal: str = ".") -> float:
        """A cell, as one of the values that `encoded` takes."""
        text = tidy(value)
        if self.kind == "text" and text in self.levels:
            return self.levels.index(text)
        if text.lower() in NO_NUMBER:
            return -1 if self.kind == "text" else math.nan
        if self.kind == "text":
            raise DataError(f"{self.name!r} is {text!r}, but the logs had only {[v for v in self.levels if v]}")
        try:
            plain = plain_number(text, decimal) if isinstance(value, str) else text
            if math.isfinite(number := TRUTHS[text.lower()] if text.lower() in TRUTHS else float(plain)):
                return number
        except ValueError:
            pass
        raise DataError(f"{self.name!r} is {text!r}, which is not a finite number")


@dataclass(frozen=True)
class TableFormat:
    """Each agent's columns, and the `arguments` of `Dataset.from_table` with which another such table is read."""

    observations: tuple[tuple[Column, ...], ...]
    actions: tuple[tuple[Column, ...], ...]
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "TableFormat":
        def columns(part: str) -> tuple[tuple[Column, ...], ...]:
            return tuple(tuple(Column(**c | {"levels": tuple(c["levels"])}) for c in own) for own in plain[part])

        return cls(columns("observations"), columns("actions"), plain["arguments"])

    @cached_property
    def meaning(self) -> list[Any]:
        """Equal for two formats if their features and actions stand for the same things."""
        return [
            [c.features for own in self.observations for c in own],
            [[(c.name, c.levels) for c in own] for own in self.actions],
        ]

    def places(self, agent: int) -> Iterator[tuple[Column, slice]]:
        """Where each column stands in that agent's observation."""
        start = 0
        for column in self.observations[agent]:
            yield column, slice(start, start := start + len(column.features))

    def joined_places(self) -> Iterator[tuple[Column, range]]:
        """Where each stands in the state, which is the observations joined."""
        start = 0
        for column in (column for own in self.observations for column in own):
            yield column, range(start, start := start + len(column.features))

    def decode(self, agent: int, observation: np.ndarray) -> dict[str, Any]:
        return {column.name: column.decoded(observation[place]) for column, place in self.places(agent)}

    def encode(self, agent: int, row: Mapping[str, Any]) -> np.ndarray:
        cells, columns = {tidy(name): value for name, value in row.items()}, self.observations[agent]
        if (time := self.arguments.get("time")) in cells and {TIME_OF_DAY, DAY_OF_WEEK} & {c.name for c in columns}:
            cells = self._clock(cells[time]) | cells
        if lacking := [column.name for column in columns if column.name not in cells]:
            needed = time if lacking[0] in (TIME_OF_DAY, DAY_OF_WEEK) else lacking[0]
            raise DataError(f"the row has no {needed!r}. Give None for a reading that is missing")
        decimal = self.arguments.get("decimal", ".")
        return np.concatenate([c.encoded(np.array([c.read(cells[c.name], decimal)]))[0] for c in columns])

    def decode_action(self, agent: int, action: Any) -> dict[str, Any]:
        columns, values = self.actions[agent], np.ravel(action).tolist()
        if len(columns) > 1 and all(column.levels for column in columns):
            places = np.unravel_index(int(values[0]), [len(column.levels) for column in columns])
            return {column.name: column.levels[place] for column, place in zip(columns, places, strict=True)}
        return {
            c.name: c.levels[round(value)] if c.kind == "text" else round(value) if c.levels else value
            for c, value in zip(columns, values, strict=True)
        }

    def encode_action(self, agent: int, given: Any) -> Any:
        """From cells by name or in order. What is already a member of the action space stays as it is."""
        columns = self.actions[agent]
        cells = (
            [given.get(c.name) for c in columns] if isinstance(given, Mapping) else np.ravel(np.array(given, object))
        )
        if len(cells) != len(columns) or not (len(columns) > 1 or isinstance(given, Mapping | str)):
            return given
        try:
            values = [
                v if c.kind == "text" and isinstance(v, int | float) and not isinstance(given, Mapping) else c.read(v)
                for c, v in zip(columns, cells, strict=True)
            ]
        except DataError as error:
            raise ActionError(f"the action {error}") from None
        for column, value in zip(columns, values, strict=True):
            if value < 0 if column.kind == "text" else math.isnan(value):
                raise ActionError(f"the action {given!r} has no {column.name!r}")
        return joint_actions(columns, np.array([values]))[0]

    def _clock(self, cell: Any) -> dict[str, Any]:
        import pandas as pd  # slow to import

        form, zone = self.arguments.get("time_format"), self.arguments.get("zone")
        written, offset = without_offset(tidy(cell))
        time = pd.to_datetime(written, format=ISO if hasattr(cell, "year") else form or ISO, errors="coerce")
        if pd.isna(time):
            raise DataError(f"{self.arguments['time']!r} is {cell!r}, which is not a time as in the logs")
        if zone and not math.isnan(offset):
            time = time.tz_localize(timezone(timedelta(seconds=offset))).tz_convert(ZoneInfo(zone))
        return {TIME_OF_DAY: time.hour + time.minute / 60 + time.second / 3600, DAY_OF_WEEK: WEEKDAYS[time.weekday()]}


def tidy(value: Any) -> str:
    """A name or a cell as text. A whole number is spelled the same whether or not its column has decimals."""
    text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
    return unicodedata.normalize("NFC", text).strip("\0").strip()


def plain_number(text: str, decimal: str) -> str:
    return text.translate(str.maketrans("\N{MINUS SIGN},.", "-.," if decimal == "," else "-,."))


def without_offset(time: str) -> tuple[str, float]:
    """A timestamp as the clock showed it, and its offset from UTC in seconds, which is NaN if it has none."""
    if ":" not in time or not (found := OFFSET.search(time)):
        return time, math.nan
    sign, hours, minutes = found.groups("0")
    return time[: found.start()], (3600 * int(hours) + 60 * int(minutes)) * (-1 if sign == "-" else 1)


def joint_actions(columns: Sequence[Column], values: np.ndarray) -> np.ndarray:
    """`values` [rows, columns] as actions [rows, size]. Several columns that all have levels make one index."""
    if len(columns) == 1 or not all(column.levels for column in columns):
        return values
    places = values - [0 if column.kind == "text" else column.levels[0] for column in columns]
    sizes = [len(column.levels) for column in columns]
    if (outside := (places != places.round().clip(0, np.subtract(sizes, 1))).any(0)).any():
        column = columns[outside.argmax()]
        raise ActionError(f"the action {column.name!r} must be one of {list(column.levels)}")
    return np.ravel_multi_index(tuple(places.astype(int).T), sizes)[:, None]
