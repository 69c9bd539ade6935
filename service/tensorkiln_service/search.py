"""Finding by what a person types, whatever its case and spacing.

SQLite folds only ASCII letters, and PostgreSQL only what its locale knows. So each row stores its
words already folded.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, and_, true

from tensorkiln.targets.names import fold_name


def fold(text: str) -> str:
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return "=".join(part.strip() for part in re.sub(r"[\s\0]+", " ", folded).split("="))


def holds(words: SQLColumnExpression[str], text: str) -> ColumnElement[bool]:
    """Whether each word of the text is a part of the stored words."""
    return and_(true(), *(words.contains(word, autoescape=True) for word in fold(text).split()))


def target_terms(text: str) -> str:
    """A card's name as people write it has brands in it, which a target's name does not."""
    return " ".join(map(fold_name, text.split())).strip() or text


def job_words(name: str, labels: Mapping[str, str], target: Mapping[str, Any]) -> dict[str, str]:
    given = target["given"] if isinstance(target["given"], str) else ""
    names = (target["name"], target["key"], given)
    targets = " ".join((*names, *map(fold_name, names)))
    pairs = " ".join(f"{key}={value}" for key, value in labels.items())
    return {"name": fold(name), "target": fold(targets), "all": fold(f"{name} {targets} {pairs}")}


def record_words(record: Mapping[str, Any]) -> str:
    fields = ("name", "model", "shapes", "kernel", "target", "device", "source")
    return fold(" ".join(record.get(field, "") for field in fields))
