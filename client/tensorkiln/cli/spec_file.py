"""Reads a spec from a JSON, TOML or YAML file, as people type one and as editors save it."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorkiln.cli import pasted_text
from tensorkiln.contract.problem import KilnError
from tensorkiln.files.reading import decode_text, open_source

_MAX_YAML_VALUES = 100_000


def read_spec(path: Path) -> dict[str, Any]:
    """The fields as written. `targets`, or a list under `target`, names several."""
    with open_source(path) as file:
        text = pasted_text.plain_syntax(decode_text(file.read(), str(path)))
    language = _LANGUAGES.get(path.suffix.lower()) or _guess(text)
    try:
        fields = _PARSERS[language](text) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace("<string>:", "line ").split())[:300]
        detail = f"{path} is not valid {language}: {cause.rstrip('.')}."
        fix = "Correct that place in the file."
        if pasted_text.has_curly_quotes(text):
            fix += " It has curly quotes: put straight ones around each string."
        raise KilnError("invalid_spec", detail, fix) from None
    if not isinstance(fields, dict) or not fields:
        fix = 'Write fields by name, such as {"target": "native"}.'
        raise KilnError("invalid_spec", f"{path} holds no fields of a spec.", fix)
    # An editor's schema hint and a key with nothing after it say nothing.
    fields = {key: value for key, value in fields.items() if key != "$schema" and value is not None}
    if isinstance(shapes := fields.get("shapes"), dict):
        fields["shapes"] = {str(name): _shape(shape) for name, shape in shapes.items()}
    return fields


def parse_shape(text: str) -> list[int | str]:
    """1x3x224x224, or with commas if a symbol has an x in it: batch,max_len."""
    text = text.strip(" []()").replace("\u00d7", ",")
    words = [word.strip() for word in text.removesuffix(",").split("," if "," in text else "x")]
    if text and not all(words):
        raise ValueError(f"{text!r} has an empty dimension")
    return [_dimension(word) for word in words] if text else []


def _dimension(size: Any) -> Any:
    """Else "224" would silently become a symbol of that name."""
    is_number = isinstance(size, str) and re.fullmatch(r"\s*-?[0-9]+(\.0*)?\s*", size)
    return int(size.partition(".")[0]) if is_number else size


def _shape(shape: Any) -> Any:
    if isinstance(shape, list):
        if len(shape) == 1 and isinstance(shape[0], str) and re.search(r"\d[x\s,]+\d", shape[0]):
            return _shape(shape[0])
        return [_dimension(size) for size in shape]
    try:
        return (
            parse_shape(re.sub(r"(?<=\d)\s+(?=\d)", ",", shape))
            if isinstance(shape, str)
            else shape
        )
    except ValueError as error:
        raise KilnError("invalid_spec", f"The shape {error}.", "Write it as a list.") from None


def _guess(text: str) -> str:
    first = re.search(r"^[ \t]*(?!#|//)(\S.*)", text, re.MULTILINE)
    if first is None or first[1].startswith(("{", "/*")):
        return "JSON"
    return "TOML" if re.match(r"\[|[\w.\"'-]+\s*=", first[1]) else "YAML"


def _json(text: str) -> Any:
    import json5  # Takes comments, trailing commas, single quotes and bare keys.

    return json5.loads(re.sub(r"(?m)^[ \t]*#.*", "", text), allow_duplicate_keys=False)


def _yaml(text: str) -> Any:
    # YAML 1.2, in which `verify: off` is a word and not a boolean.
    from ruamel.yaml import YAML, YAMLError

    text = pasted_text.without_tabs(text)
    try:
        _refuse_alias_flood(list(YAML(typ="safe", pure=True).compose_all(text)))
        loaded = YAML(typ="safe", pure=True).load_all(text)
        documents = [document for document in loaded if document is not None]
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise ValueError(f"line {mark.line + 1}: {problem}" if mark else str(problem)) from None
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} documents, and a spec is one")
    return documents[0] if documents else {}


def _refuse_alias_flood(pending: list[Any]) -> None:
    """A few lines of aliases within aliases can stand for billions of values."""
    for _ in range(_MAX_YAML_VALUES):
        if not pending:
            return
        node = pending.pop()
        inner = node if isinstance(node, tuple) else node.value  # A mapping's node holds pairs.
        pending += [] if isinstance(inner, str) else inner
        if len(pending) > _MAX_YAML_VALUES:
            break
    raise ValueError(f"with its aliases written out, it has over {_MAX_YAML_VALUES:,} values")


_PARSERS: dict[str, Callable[[str], Any]] = {"JSON": _json, "TOML": tomllib.loads, "YAML": _yaml}
_LANGUAGES = {".json": "JSON", ".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}
