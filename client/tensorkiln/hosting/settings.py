"""The settings that the service and workers share. Each is a TENSORKILN_* variable."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Self

from pydantic import Field, FilePath, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensorkiln.contract.problem import KilnError
from tensorkiln.hosting.logs import LogFormat, LogLevel
from tensorkiln.hosting.redis_tls import with_checks


def user_folder(variable: str, default: str) -> Path:
    """TensorKiln's folder in one of the XDG base directories."""
    return Path(os.environ.get(variable) or Path.home() / default, "tensorkiln")


def default_data_dir() -> Path:
    return user_folder("XDG_DATA_HOME", ".local/share")


class ProcessSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TENSORKILN_", env_ignore_empty=True)

    data_dir: Path = Field(default_factory=default_data_dir)
    redis_ca_file: FilePath | None = None
    broker_url: str | None = Field(None, pattern=r"^(rediss?|redis\+socket|filesystem)://")
    log_format: LogFormat = "auto"
    log_level: LogLevel = "info"

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().absolute()

    @field_validator("broker_url", "tuning_url", check_fields=False)
    @classmethod
    def _check_certificates(cls, url: str | None, earlier: ValidationInfo) -> str | None:
        return url and with_checks(url, earlier.data.get("redis_ca_file"))

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """From the environment, and from the flags that were given."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            # Without the values, which may hold passwords.
            faults = [f"TENSORKILN_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors()]
            fix = "Correct the variable or its flag."
            raise KilnError("invalid_setting", "; ".join(faults) + ".", fix) from None
