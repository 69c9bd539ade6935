"""Give jobs and tuning records words to be found by, a job its lane, and a record its job."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

from tensorkiln_service.search import job_words, record_words

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("lane", sa.Text(), nullable=True))
    words = sa.Column("words", sa.JSON(none_as_null=True), nullable=False, server_default="{}")
    op.add_column("jobs", words)
    op.add_column("records", sa.Column("job", sa.Text(), nullable=True))
    op.add_column("records", sa.Column("words", sa.Text(), nullable=False, server_default=""))
    op.create_index(op.f("ix_records_job"), "records", ["job"], unique=False)
    _fill("jobs", ["name", "labels", "target"], job_words)
    _fill("records", ["record"], record_words)


def _fill(name: str, sources: list[str], words_of: Callable[..., Any]) -> None:
    """In batches, as there may be millions of rows."""
    connection = op.get_bind()
    table = sa.Table(name, sa.MetaData(), autoload_with=connection)
    keys = list(table.primary_key)
    change = sa.update(table).where(*(key == sa.bindparam(f"at_{key.name}") for key in keys))
    first = sa.select(*keys, *(table.c[source] for source in sources)).order_by(*keys).limit(5000)
    query = first
    while rows := connection.execute(query).all():
        values = [
            {f"at_{key.name}": value for key, value in zip(keys, row, strict=False)}
            | {"words": words_of(*row[len(keys) :])}
            for row in rows
        ]
        connection.execute(change, values)
        query = first.where(sa.tuple_(*keys) > tuple(rows[-1][: len(keys)]))
