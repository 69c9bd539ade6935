"""The service's settings. Each is a TENSORKILN_* variable, listed in docs/operations.md."""

from __future__ import annotations

import base64
import ipaddress
from pathlib import Path

from pydantic import ByteSize, Field, SecretStr, field_validator

from tensorkiln.contract.limits import Limits
from tensorkiln.hosting.broker import LOCAL_SCHEME
from tensorkiln.hosting.settings import ProcessSettings


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _webhook_keys(secret: SecretStr) -> list[bytes]:
    words = secret.get_secret_value().split()
    return [base64.b64decode(word.removeprefix("whsec_"), validate=True) for word in words]


class Settings(ProcessSettings, Limits):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: int = Field(1, ge=0)

    database_url: str | None = Field(None, pattern=r"^(sqlite|postgres(ql)?)(\+\w+)?://")
    blob_url: str | None = Field(None, pattern=r"^(file|s3)://")
    tuning_url: str | None = Field(None, pattern=r"^(rediss?|unix)://")

    admin_token: SecretStr | None = Field(None, min_length=16)
    worker_token: SecretStr | None = Field(None, min_length=16)

    max_upload_bytes: ByteSize = ByteSize(8 << 30)
    max_queued_jobs: int = Field(10_000, gt=0, description="In one project")
    max_requests_per_minute: int = Field(3000, gt=0, description="That change something, a token")
    max_job_seconds: float = Field(3600, gt=0, description="Beyond the tuning budget")
    max_tuning_seconds: float = Field(6 * 3600, gt=0)
    max_queue_seconds: float = Field(24 * 3600, gt=0, description="With no worker fit for the job")
    max_attempts: int = Field(3, gt=0)
    max_storage_bytes: ByteSize | None = None
    retention_days: float | None = Field(None, gt=0)
    blob_grace_seconds: float = Field(600, ge=0, description="How long an unused blob is kept")
    store_timeout_seconds: float = Field(10, ge=1, description="Of silence from PostgreSQL or S3")
    lease_seconds: float = Field(30, ge=1)

    # Each of these three is a list, with spaces between its entries.
    model_url_prefixes: str = Field("", pattern=r"^(\s*(https?|s3)://[^\s,@?#]+)*\s*$")
    webhook_hosts: str = Field("", pattern=r"^[^/,*]*$")
    webhook_secret: SecretStr | None = None
    webhook_attempts: int = Field(10, gt=0, le=100)
    webhook_retry_seconds: float = Field(5, gt=0, description="Each later pause is 4 times longer")

    @field_validator("webhook_secret")
    @classmethod
    def _check_webhook_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret and min(map(len, _webhook_keys(secret)), default=0) < 24:
            raise ValueError("it must be whsec_ and then 24 or more random bytes in base64")
        return secret

    @property
    def webhook_keys(self) -> list[bytes]:
        return _webhook_keys(self.webhook_secret) if self.webhook_secret else []

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.model_fields})

    @property
    def broker(self) -> str:
        return self.broker_url or f"{LOCAL_SCHEME}{self.data_dir / 'queue'}"

    @property
    def blob_folder(self) -> Path | None:
        """None if the blobs are in a bucket."""
        url = self.blob_url or f"file://{self.data_dir / 'blobs'}"
        return Path(url.removeprefix("file://")) if url.startswith("file://") else None

    @property
    def tick_seconds(self) -> float:
        """Between heartbeats, and between the reconciler's rounds."""
        return min(1.0, self.lease_seconds / 4)
