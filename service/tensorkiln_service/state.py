"""The stores that a service process works with."""

from __future__ import annotations

from pathlib import Path

from sqlalchemy.exc import OperationalError

from tensorkiln.contract.problem import KilnError
from tensorkiln.hosting.broker import LOCAL_SCHEME
from tensorkiln_service.blobs import Blobs
from tensorkiln_service.database import Database
from tensorkiln_service.fleet import Fleet
from tensorkiln_service.records import Records
from tensorkiln_service.redis_records import RedisRecords
from tensorkiln_service.settings import Settings
from tensorkiln_service.tokens import Tokens


class Service:
    def __init__(self, settings: Settings, *, embedded: bool = False) -> None:
        self.settings, self.embedded = settings, embedded
        self.database = Database(settings)
        self.database.migrate()
        self.tokens = Tokens(settings, self.database)
        self.tokens.refresh()
        self.blobs = Blobs(settings, self.database)
        redis = settings.tuning_url
        self.records = RedisRecords(self.database, redis) if redis else Records(self.database)
        self.fleet = Fleet(settings, self.database)
        # The ids of the workers that this process starts, and of those not yet heard from.
        self.local_workers: set[str] = set()
        self.unheard: set[str] = set()

    def stored_paths(self) -> list[Path]:
        """Where it keeps things on this machine."""
        settings = self.settings
        paths = [settings.data_dir, *self.database.files]
        if settings.blob_folder:
            paths.append(settings.blob_folder)
        if settings.broker.startswith(LOCAL_SCHEME):
            paths.append(Path(settings.broker.removeprefix(LOCAL_SCHEME)))
        return [path.absolute() for path in paths]


def open_service(settings: Settings, *, embedded: bool = False) -> Service:
    try:
        return Service(settings, embedded=embedded)
    except (OperationalError, OSError) as error:
        cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
        fix = "Check --data-dir and TENSORKILN_DATABASE_URL."
        raise KilnError("unavailable", f"Cannot open the service's data: {cause}.", fix) from None
