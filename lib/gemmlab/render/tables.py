"""Render data frames as pandas Stylers in the report's style."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
from pandas.io.formats.style import Styler

from gemmlab.render.html import TEMPLATES, Html

CellKind = Literal["", "good", "bad", "unclear", "absent", "neutral", "best"]
Format = str | Callable[[Any], str]
#: pandas truncates a table with more cells than this.
_MAX_CELLS = 2**31


@dataclass(frozen=True)
class Cell:
    """A table cell with formatting, a tooltip or a link."""

    text: str
    #: A second line.
    small: str = ""
    kind: CellKind = ""
    #: Background intensity, from 1 (dark blue) through 0 (none) to -1 (dark orange).
    depth: float = 0.0
    #: A background of any CSS colour. A translucent one suits both themes.
    colour: str = ""
    tip: str = ""
    link: str = ""
    #: The value in `.data`, and the sort key. Defaults to `text`.
    value: Any = None


def _get_cell_value(item: Any) -> Any:
    if not isinstance(item, Cell):
        return item
    return item.text if item.value is None else item.value


class _Table(Styler):
    """A Styler whose template escapes all text, including that of `.format` and `.set_caption`."""

    template_html = TEMPLATES.get_template("table.html")
    extras: Mapping[str, Any] = {}

    def to_html(self, buf: Any = None, **options: Any) -> Any:
        with pd.option_context("styler.render.max_elements", _MAX_CELLS):
            return super().to_html(buf, **self.extras, **options)

    def _repr_html_(self) -> str:
        return Html(self.to_html())._repr_html_()


def _create_styler(frame: pd.DataFrame, **extras: Any) -> Styler:
    styler = _Table(frame.map(_get_cell_value), cell_ids=False)
    cells = {
        (f"row{row}", f"col{column}"): item
        for row, items in enumerate(frame.itertuples(index=False, name=None))
        for column, item in enumerate(items)
        if isinstance(item, Cell)
    }
    styler.extras = {"cells": cells, **extras}
    return styler.format(lambda x: f"{x:.4g}" if isinstance(x, float) else str(x), na_rep="")


def render_table(
    frame: pd.DataFrame,
    formats: Mapping[str, Format] | None = None,
    *,
    note: str = "",
    fold: str = "",
) -> Styler | None:
    """Render the non-empty columns of `frame`, or return None if it has no rows.

    A value may be a `Cell`. `formats` maps columns to a format string such as `"{:.0%}"`, or to a
    function. If `fold` is given, the table is collapsed under that text.
    """
    non_empty = frame.loc[:, (frame.notna() & (frame != "")).any()].reset_index(drop=True)
    if non_empty.empty:
        return None
    styler = _create_styler(non_empty, note=note, fold=fold).hide(axis="index")
    for column, formatter in (formats or {}).items():
        if column in non_empty:
            styler.format(formatter, subset=[column], na_rep="")
    return styler


def render_grid(
    cells: Mapping[tuple[str, str], Cell], *, corner: str = "", note: str = "", fold: str = ""
) -> Styler | None:
    """Render `cells`, keyed by (row label, column label), as a heat map. None if it is empty.

    Rows and columns are in order of first occurrence.
    """
    if not cells:
        return None
    rows, columns = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))
    body = [[cells.get((row, column)) for column in columns] for row in rows]
    frame = pd.DataFrame(body, index=rows, columns=columns).rename_axis(columns=corner or None)
    return _create_styler(frame, note=note, fold=fold, is_grid=True)
