"""Keep what an attempt found for the next: the trials that it spent, and a need for PyTorch."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for column in (
        sa.Column("tuned_trials", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("needs_torch", sa.Boolean(), nullable=False, server_default=sa.false()),
    ):
        op.add_column("jobs", column)
