"""Give jobs a kind, labels, an idempotency key and a webhook."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for column in (
        sa.Column("kind", sa.Text(), nullable=False, server_default="build"),
        sa.Column("labels", sa.JSON(none_as_null=True), nullable=False, server_default="{}"),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("fingerprint", sa.Text(), nullable=True),
        sa.Column("webhook", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("webhook_due", sa.Double(), nullable=True),
    ):
        op.add_column("jobs", column)
    keys = ["project", "idempotency_key"]
    op.create_index(op.f("ix_jobs_project_idempotency_key"), "jobs", keys, unique=True)
    op.create_index(op.f("ix_jobs_webhook_due"), "jobs", ["webhook_due"], unique=False)
