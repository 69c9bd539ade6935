"""Connections and transactions, alike on SQLite and PostgreSQL."""

from __future__ import annotations

import fcntl
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, Connection, create_engine, event, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from tensorkiln_service.postgres import postgres_engine
from tensorkiln_service.privacy import private_file, shut_others_out
from tensorkiln_service.settings import Settings
from tensorkiln_service.tables import JobRow, Table

_MIGRATION_LOCK = 0x6B696C6E


class Database:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.data_dir
        default = URL.create("sqlite", database=str(settings.data_dir / "tensorkiln.db"))
        url = make_url(settings.database_url or default)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self._write_turn: AbstractContextManager[Any] = nullcontext()
        # SQLite's: the database, then the two that it keeps beside it.
        self.files: list[Path] = []
        if self.is_sqlite:
            self.files = [Path(f"{url.database}{end}").absolute() for end in ("", "-wal", "-shm")]
            options = {"timeout": 30, "isolation_level": None}
            self.engine = create_engine(url, connect_args=options, pool_size=16, max_overflow=-1)
            event.listen(self.engine, "connect", _prepare_sqlite)
            # SQLite's own wait for the write lock polls, and sleeps up to 100 ms.
            self._write_turn = threading.Lock()
        else:
            self.engine = postgres_engine(url, settings.store_timeout_seconds)
        # Each is told of the jobs that a transaction changed, once it is committed.
        self.listeners: list[Callable[[list[JobRow]], None]] = []

    def migrate(self) -> None:
        """Brings the schema up to date. Several processes may start at once."""
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if self.files:
            private_file(self.files[0])  # New ones beside it get its mode.
        for file in self.files[1:]:
            with suppress(FileNotFoundError):
                shut_others_out(file)
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations"))
        with private_file(self._folder / "migration.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with self._migration() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")

    @contextmanager
    def _migration(self) -> Iterator[Connection]:
        if self.is_sqlite:
            with self.write() as session:
                yield session.connection()
            return
        engine = postgres_engine(self.engine.url, patience=None)  # A large table takes minutes.
        try:
            with engine.begin() as connection:
                connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
                yield connection
        finally:
            engine.dispose()

    def read(self) -> Session:
        return Session(self.engine)

    @contextmanager
    def write(self) -> Iterator[Session]:
        """One transaction. SQLite locks everything; for PostgreSQL, lock the rows to be changed."""
        with self._write_turn, Session(self.engine, expire_on_commit=False) as session:
            if self.is_sqlite:
                session.execute(text("BEGIN IMMEDIATE"))
            yield session
            session.commit()
        if changed := session.info.get("changed"):
            for listener in self.listeners:
                listener(list(changed.values()))

    def upsert(self, table: type[Table]) -> Any:
        """An INSERT that has `on_conflict_do_update`."""
        return (sqlite if self.is_sqlite else postgresql).insert(table)


def _prepare_sqlite(connection: Any, _: Any) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
