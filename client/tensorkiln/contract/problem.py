"""Errors and diagnostics, as requests, jobs and reports carry them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Model = TypeVar("Model", bound=BaseModel)


class Problem(BaseModel):
    """An RFC 9457 problem. `code` is stable; `detail` names the cause and `fix` the way out."""

    model_config = ConfigDict(extra="allow")

    type: str = "about:blank"
    title: str = ""
    status: int = 422
    code: str
    detail: str
    fix: str
    stage: str | None = None


class Diagnostic(BaseModel):
    """Something that the user should know about a build."""

    code: str
    severity: Literal["info", "warning", "error"]
    stage: str
    message: str
    fix: str = ""
    nodes: list[str] = Field(default_factory=list)


class KilnError(Exception):
    """The root of TensorKiln's errors: a cause that the user can act on, and what to do."""

    def __init__(
        self,
        code: str,
        detail: str,
        fix: str,
        *,
        status: int = 422,
        diagnostics: list[Diagnostic] | None = None,
    ) -> None:
        super().__init__(f"{detail} {fix}".strip())
        title = code.replace("_", " ").capitalize()
        self.problem = Problem(title=title, status=status, code=code, detail=detail, fix=fix)
        self.diagnostics = diagnostics or []


def invalid(faults: Sequence[Mapping[str, Any]], within: tuple[str, ...] = ()) -> KilnError:
    """From pydantic's list of errors."""
    lines, in_spec = [], False
    for fault in faults[:5]:
        place = [str(part) for part in (*within, *fault["loc"]) if part != "body"]
        in_spec = in_spec or place[:1] == ["spec"]
        message = str(fault["msg"]).removeprefix("Value error, ")
        lines.append(f"{'.'.join(place) or 'body'}: {message}"[:500])
    code = "invalid_spec" if in_spec else "invalid_request"
    return KilnError(code, "; ".join(lines) + ".", "Correct it; /docs describes every field.")


def validated(model: type[Model], given: object, *within: str) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise invalid(error.errors(), within) from None
