"""API tokens. Only their digests are stored."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from dataclasses import dataclass
from typing import Literal, cast

from sqlalchemy import select

from tensorkiln.contract.problem import KilnError
from tensorkiln_service.database import Database
from tensorkiln_service.settings import Settings, is_loopback
from tensorkiln_service.tables import TokenRow

Role = Literal["client", "worker", "admin"]
DEFAULT_PROJECT = "default"
# A project's name becomes a folder's, in the blob store and on workers.
PROJECT_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,62}$"
_REFRESH_SECONDS = 1


@dataclass(frozen=True)
class Caller:
    token: str
    role: Role
    project: str = DEFAULT_PROJECT

    def sees(self, project: str) -> bool:
        return project == self.project or self.role == "admin"


# The user who runs the service, while it has no tokens or if it is embedded.
OWNER = Caller("none", "admin")


class Tokens:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        # Lets this process's own workers in, and does not count as a configured token.
        self.local = secrets.token_urlsafe(32)
        self._fixed = {_digest(self.local): Caller("local", "worker")}
        if admin := settings.admin_token:
            self._fixed[_digest(admin.get_secret_value())] = Caller("admin", "admin")
        if worker := settings.worker_token:
            self._fixed[_digest(worker.get_secret_value())] = Caller("worker", "worker")
        self.configured = len(self._fixed) > 1
        self._exposed = not is_loopback(settings.host)
        self._callers = self._fixed
        self._read_at = -float("inf")

    @property
    def required(self) -> bool:
        return self.configured or self._exposed

    @property
    def stale(self) -> bool:
        return time.monotonic() > self._read_at + _REFRESH_SECONDS

    def refresh(self) -> None:
        rows = self.rows()
        # Revoked ones count: revoking the last token must not open the service.
        self.configured = self.configured or bool(rows)
        self._callers = self._fixed | {
            row.sha256: Caller(row.id, cast(Role, row.role), row.project)
            for row in rows
            if row.revoked is None
        }
        self._read_at = time.monotonic()

    def admit_owner(self) -> str:
        """A token for the process that embeds this service, good for as long as it runs."""
        secret = secrets.token_urlsafe(32)
        self._fixed[_digest(secret)] = OWNER
        self.refresh()
        return secret

    def caller(self, secret: str) -> Caller | None:
        return self._callers.get(_digest(secret))

    def rows(self) -> list[TokenRow]:
        with self._database.read() as session:
            return list(session.scalars(select(TokenRow).order_by(TokenRow.created)))

    def create(self, role: Role, project: str, name: str) -> str:
        """Returns the secret, which cannot be read again."""
        if not re.fullmatch(PROJECT_PATTERN, project):
            fix = "Use up to 63 lower-case letters, digits, '-' and '_'."
            raise KilnError("invalid_request", f"{project!r} cannot name a project.", fix)
        identifier = secrets.token_hex(4)
        secret = f"tk_{identifier}_{secrets.token_urlsafe(32)}"
        row = TokenRow(id=identifier, sha256=_digest(secret), name=name, role=role, project=project)
        row.created = time.time()
        with self._database.write() as session:
            session.add(row)
        return secret

    def revoke(self, identifier: str) -> None:
        with self._database.write() as session:
            row = session.get(TokenRow, identifier)
            if row is None:
                fix = "`tensorkiln token list` shows the ids."
                raise KilnError("not_found", f"No token has the id {identifier}.", fix, status=404)
            row.revoked = row.revoked or time.time()


def _digest(secret: str) -> str:
    # A token is long and random, so a fast hash is as safe as a slow one.
    return hashlib.sha256(secret.encode()).hexdigest()
