"""How large a model may be. The service sets these, and the compiler's front ends hold to them."""

from __future__ import annotations

from pydantic import BaseModel, ByteSize, Field


class Limits(BaseModel):
    """Each is also a setting of the service: `max_nodes` is TENSORKILN_MAX_NODES."""

    max_unpacked_bytes: ByteSize = Field(ByteSize(16 << 30), description="In one archive")
    max_archive_members: int = Field(20_000, gt=0)
    max_nodes: int = Field(200_000, gt=0, description="With subgraphs and functions expanded")
    max_nesting: int = Field(32, gt=0, description="Of subgraphs and functions")
    max_tensor_bytes: ByteSize = Field(ByteSize(8 << 30), description="One tensor, as declared")
