"""Figures in Plotly's JSON schema. The browser renders them, so they cost a search no time."""

from html import escape
from typing import Any

Figure = dict[str, Any]

COLORS = ("#2563eb", "#d97706", "#059669", "#9333ea", "#dc2626")
GREY = "#9ca3af"


def make_figure(traces: list[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    axes = {name: {"automargin": True, "zeroline": False} | axis for name, axis in (("xaxis", x), ("yaxis", y))}
    legend = {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"}
    defaults = {"margin": {"l": 55, "r": 10, "t": 30, "b": 45}, "height": 320, "legend": legend, "font": {"size": 12}}
    return {"data": traces, "layout": defaults | axes | layout}


def make_axis(text: str, **axis: Any) -> dict[str, Any]:
    return {"title": {"text": escape_label(text), "standoff": 8}} | axis


def escape_label(text: str) -> str:
    """Escape `text`, because Plotly interprets HTML tags in labels."""
    return escape(text, quote=False)


def make_named_ticks(names: list[str]) -> dict[str, Any]:
    ticks = {"tickvals": list(range(len(names))), "ticktext": [escape_label(name[:40]) for name in names]}
    return ticks | {"ticklabeloverflow": "allow"}
