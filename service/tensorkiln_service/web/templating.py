"""The templates, and how they spell quantities."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape


def figure(value: float) -> str:
    """Three significant digits, and never an exponent for a large one."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 120:
        return f"{seconds // 60:.0f} min {seconds % 60:.0f} s"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def size(count: int | None) -> str:
    if count is None:
        return "-"
    step = min((len(str(count)) - 1) // 3, 3)
    return f"{figure(count / 1000**step)} {('B', 'kB', 'MB', 'GB')[step]}"


def prose(text: str) -> Markup:
    """Escaped, with what stands between backticks set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@cache
def asset(name: str) -> Markup:
    return Markup(resources.files("tensorkiln_service").joinpath(f"static/{name}").read_text())


_templates = Environment(
    loader=PackageLoader("tensorkiln_service"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"figure": figure, "duration": duration, "size": size, "prose": prose}
_templates.globals["asset"] = asset


def render(template: str, /, **values: object) -> str:
    return _templates.get_template(template).render(values)
