"""A table's cells as numbers and texts. pandas parses the file, and an error names the row and the column."""

import csv
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from marl_wm_envs.core.errors import ConfigError, DataError, FileFormatError
from marl_wm_envs.core.extras import require
from marl_wm_envs.core.files import PathLike, check_fits_memory, existing_file, expanded
from marl_wm_envs.core.table import NO_NUMBER, NO_VALUE, TRUTHS, plain_number, tidy

PARQUET, SEPARATORS, MOST_TITLE_LINES = (".parquet", ".pq"), ",;\t|", 30
PEAK = 4  # times a file's size
# A number with a unit or with other signs, as in 21,5 or 40% or $3. A time or a name has more to it.
NEARLY_A_NUMBER = r"[^\w]{0,3}\d[\d.,'\s]*([eE][-+]?\d+)?\s?([^\d\s:/-]\S{0,11})?"
FEW_CATEGORIES, OFTEN = 8, 3
FLAGS = TRUTHS | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0, "1": 1.0, "0": 0.0}


@dataclass
class Cells:
    """The `table` has stripped names, and no empty row. Its index is the row that a spreadsheet shows."""

    table: pd.DataFrame
    source: str
    decimal: str = "."

    @classmethod
    def read(
        cls,
        source: PathLike | pd.DataFrame,
        needed: Collection[str],
        labels: Collection[str],
        decimal: str,
        encoding: str,
    ) -> Self:
        """The header is the first line with the `needed` columns. The columns `labels` are never read as numbers."""
        if isinstance(source, pd.DataFrame):
            table, name = source, "the table"
        elif (path := existing_file(expanded(source))).suffix.lower() in PARQUET:
            table, name = _parquet(path), str(path)
        else:
            table, name = _csv(path, needed, labels, decimal, encoding), str(path)
        if indexed := [level for level in table.index.names if level in needed and level not in table]:
            table = table.reset_index(indexed)
        if not (table.index.is_unique and pd.api.types.is_integer_dtype(table.index)):
            table = table.reset_index(drop=True)
        table = table.set_axis([tidy(column) for column in table.columns], axis=1)
        table = table.loc[:, [not re.fullmatch(r"(Unnamed: \d+)?", column) for column in table.columns]]
        if table.columns.has_duplicates:
            raise DataError(f"{name} has two columns called {table.columns[table.columns.duplicated()][0]!r}")
        cells = cls(table.dropna(how="all"), name, decimal)
        cells.check_has(needed)
        if cells.table.empty:
            raise DataError(f"{name} has no rows")
        return cells

    def check_has(self, names: Iterable[str]) -> None:
        known = list(self.table.columns)
        for name in (name for name in names if name not in known):
            close = [other for other in known if other.lower() == name.lower()] or get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its columns are {str(known)[:500]}"
            raise DataError(f"{self.source} has no column {name!r}. {hint}")

    def error(self, position: Any, column: str, cause: str) -> DataError:
        """About the row at that `position`."""
        return DataError(f"{self.source}, row {self.table.index[position]}, column {column!r}: {cause}")

    def distinct(self, name: str) -> tuple[np.ndarray, pd.Series]:
        """[rows] of indices, which are -1 for an empty cell, into the column's distinct texts."""
        codes, values = pd.factorize(self.table[name])
        merged, texts = pd.factorize(pd.Series([tidy(value) or None for value in values], dtype=object))
        return np.append(merged, -1)[codes], pd.Series(texts, dtype=object)

    def labels(self, name: str, absent: Collection[str] = ()) -> tuple[np.ndarray, list[str]]:
        """The same, into texts in their natural order. Those that are `absent` in lower case count as empty."""
        codes, texts = self.distinct(name)
        kept = sorted((text for text in texts if text.lower() not in absent), key=natural)
        spelled = dict[str, str]()
        for text in kept:
            if (other := spelled.setdefault(unicodedata.normalize("NFKC", text).lower().rstrip("."), text)) != text:
                position = (codes == (texts == text).argmax()).argmax()
                raise self.error(position, name, f"{text!r} is spelled {other!r} in other rows: use one spelling")
        return np.append(pd.Index(kept, dtype=object).get_indexer(pd.Index(texts)), -1)[codes], kept

    def required_labels(self, name: str) -> tuple[np.ndarray, list[str]]:
        codes, texts = self.labels(name)
        if (codes < 0).any():
            raise self.error(codes.argmin(), name, "the cell is empty. Fill it, or delete the row")
        return codes, texts

    def is_text(self, name: str, absent: Collection[str] = NO_NUMBER) -> bool:
        """Whether the column holds categories, and not numbers with a few faults. Those `absent` count as empty."""
        column = self.table[name]
        if pd.api.types.is_numeric_dtype(column):
            return False
        codes, texts = self.distinct(name)
        is_cell, counts = ~texts.str.lower().isin(absent), np.bincount(codes + 1)[1:]
        if not (words := (self._parsed(texts).isna() & is_cell)).any():
            return False
        # A few that each come often, such as off, 1 and 2, or 1st and 2nd, lose nothing as categories.
        is_few = is_cell.sum() <= FEW_CATEGORIES and counts[words].min() >= OFTEN
        if (is_few and not texts.str.contains(r"\d[.,]\d").any()) or isinstance(column.dtype, pd.CategoricalDtype):
            return True
        nearly = (~words | texts.str.fullmatch(NEARLY_A_NUMBER))[is_cell]
        return bool(2 * nearly.sum() <= len(nearly) and not (len(nearly) == 2 and words.sum() == 1))

    def _parsed(self, texts: pd.Series) -> pd.Series:
        lower = texts.str.lower()
        plain = lower.map(lambda text: plain_number(text, self.decimal))
        return pd.to_numeric(plain.where(~lower.isin(TRUTHS), lower.map(TRUTHS)), errors="coerce").astype(float)

    def numbers(self, name: str) -> np.ndarray:
        """[rows], with NaN for an empty cell."""
        column = self.table[name]
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(float, na_value=np.nan)
        else:
            codes, texts = self.distinct(name)
            parsed = self._parsed(texts)
            if (bad := (parsed.isna() & ~texts.str.lower().isin(NO_NUMBER)).to_numpy()).any():
                position = np.append(bad, False)[codes].argmax()
                text = texts[codes[position]]
                cure = "Correct it, or leave the cell empty"
                if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", text):
                    cure = "If the comma is a decimal sign, pass decimal=','. Otherwise remove it"
                raise self.error(position, name, f"{text!r} is not a number. {cure}")
            values = np.append(parsed.to_numpy(), np.nan)[codes]
        if (huge := abs(values) > np.finfo(np.float32).max).any():
            raise self.error(huge.argmax(), name, f"{values[huge][0]:g} is too large. Leave a missing value empty")
        return values

    def flags(self, name: str) -> np.ndarray:
        """[rows]. An empty cell is false."""
        codes, texts = self.distinct(name)
        lower = texts.str.lower().str.replace(r"[.,]0*$", "", regex=True)
        values = np.append(lower.map(FLAGS).where(~lower.isin(NO_VALUE), 0.0).to_numpy(float), 0)[codes]
        if np.isnan(values).any():
            position = np.isnan(values).argmax()
            raise self.error(position, name, f"{texts[codes[position]]!r} is not true or false, yes or no, 1 or 0")
        return values > 0


def natural(text: str) -> list[Any]:
    """A key by which b2 sorts before b10."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def _parquet(path: Path) -> pd.DataFrame:
    arrow = require("pyarrow", "parquet")
    try:
        return pd.read_parquet(path)
    except (arrow.ArrowException, OSError) as error:
        raise FileFormatError(f"{path} is cut off, damaged or not a Parquet file: {error}") from error


def _csv(path: Path, needed: Collection[str], labels: Collection[str], decimal: str, encoding: str) -> pd.DataFrame:
    check_fits_memory(path, path.stat().st_size, PEAK)
    if decimal not in (".", ","):
        raise ConfigError(f"decimal must be '.' or ',', not {decimal!r}")
    try:
        with path.open(encoding=encoding) as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # of a row with more cells than the header
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            lines = list(islice(iter(lambda: file.readline(2**17), ""), MOST_TITLE_LINES)) or [""]
            headers = [
                (
                    number,
                    separator,
                    [tidy(name) for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])],
                )
                for number, line in enumerate(lines)
                for separator in SEPARATORS
            ]
            number, separator, names = max(
                headers, key=lambda h: (len({*map(str.lower, h[2])} & {*map(str.lower, needed)}), -h[0], len(h[2]))
            )
            file.seek(0)
            table = pd.read_csv(
                file,
                sep=separator,
                skiprows=number + 1,
                names=list(range(len(names) or 1)),
                index_col=False,
                dtype={place: str for place, name in enumerate(names) if name in labels},
                decimal=decimal,
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
            )
    except UnicodeError as error:
        raise FileFormatError(
            f"{path} is not text in {encoding}. Save it as CSV UTF-8, or pass its encoding, as 'cp1252' or 'utf-16'"
        ) from error
    except LookupError as error:
        raise ConfigError(f"{encoding!r} is not an encoding") from error
    except (ValueError, csv.Error, pd.errors.ParserWarning) as error:
        raise FileFormatError(
            f"{path} is not a table with as many cells in each row as in its header: {error}"
        ) from error
    return table.set_axis(names or [""], axis=1).set_axis(table.index + number + 2)
