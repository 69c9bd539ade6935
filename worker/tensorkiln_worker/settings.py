"""A worker's settings. Each is a TENSORKILN_* variable, listed in docs/operations.md."""

from __future__ import annotations

import os
import secrets
import socket
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, SecretStr, field_validator
from pydantic_settings import NoDecode

from tensorkiln.contract.job import Lane, WorkerId
from tensorkiln.hosting.settings import ProcessSettings, user_folder
from tensorkiln.sdk.transport import DEFAULT_URL
from tensorkiln.targets.probe.cgroup import memory_limit
from tensorkiln_worker.sandbox import Level


def _most_of_memory() -> ByteSize:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return ByteSize(0.8 * min(total, memory_limit() or total))


class Settings(ProcessSettings):
    server: str = Field(DEFAULT_URL, pattern=r"^https?://")
    token: SecretStr | None = None
    worker_id: WorkerId = Field(default_factory=lambda: secrets.token_hex(6))
    worker_name: str = Field(default_factory=socket.gethostname)
    lanes: Annotated[list[Lane], NoDecode] = Field(["build", "tune"], min_length=1)
    scratch_dir: Path = Field(
        default_factory=lambda: Path(tempfile.gettempdir(), f"tensorkiln-{os.getuid()}")
    )
    cache_dir: Path = Field(default_factory=lambda: user_folder("XDG_CACHE_HOME", ".cache"))
    sandbox: Literal["auto"] | Level = "auto"
    sandbox_readable: Annotated[list[Path], NoDecode] = Field(default_factory=list)
    max_job_memory: ByteSize = Field(default_factory=_most_of_memory)
    max_cache_bytes: ByteSize = Field(ByteSize(4 << 30), description="For each project")
    drain_seconds: float = Field(60, ge=0)

    @field_validator("lanes", "sandbox_readable", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        return list(dict.fromkeys(given.split(","))) if isinstance(given, str) else given

    @field_validator("scratch_dir", "cache_dir")
    @classmethod
    def _resolve(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()
