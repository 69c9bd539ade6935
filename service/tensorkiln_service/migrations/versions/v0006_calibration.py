"""Keep a job's calibration samples."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("calibration", sa.Text(), nullable=True))
