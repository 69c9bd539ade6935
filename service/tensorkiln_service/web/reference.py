"""The API reference, from the OpenAPI description. It needs no script and no other host."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from markupsafe import Markup, escape

from tensorkiln_service.web.templating import render


def render_reference(document: dict[str, Any], base: str, examples: dict[str, str]) -> str:
    groups = defaultdict(list)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            groups[operation["tags"][0]].append(operation | {"path": path, "method": method})
    return render(
        "docs.html",
        page="docs",
        base=base,
        groups=groups,
        examples=examples,
        schemas=document["components"]["schemas"],
        spell=_spell,
        as_json=lambda value: json.dumps(value, indent=2),
    )


def _spell(schema: dict[str, Any] | bool) -> Markup:
    """A schema's type in a few words, with links to the schemas that it names."""
    if not isinstance(schema, dict):
        return Markup("anything")
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return Markup('<a href="#{0}">{0}</a>').format(name)
    if "anyOf" in schema:
        return Markup(" or ").join(map(_spell, schema["anyOf"]))
    if "enum" in schema:
        return escape(" | ".join(map(json.dumps, schema["enum"])))
    if "items" in schema:
        return Markup("list of ") + _spell(schema["items"])
    if values := schema.get("additionalProperties"):
        return Markup("map of ") + _spell(values)
    return escape(schema.get("format") or schema.get("type", "anything"))
