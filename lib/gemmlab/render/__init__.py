"""All HTML generation: tables, page fragments and complete pages."""

from gemmlab.render.html import (
    Html,
    View,
    as_html,
    join_views,
    notice,
    render_code,
    render_collapsed,
    render_conclusion,
    render_error,
    render_template,
)
from gemmlab.render.tables import Cell, render_grid, render_table

__all__ = [
    "Cell",
    "Html",
    "View",
    "as_html",
    "join_views",
    "notice",
    "render_code",
    "render_collapsed",
    "render_conclusion",
    "render_error",
    "render_grid",
    "render_table",
    "render_template",
]
