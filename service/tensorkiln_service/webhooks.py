"""Tells a job's webhook that it has ended, as the Standard Webhooks specification says.

What is owed is in the job's row, so a restart loses nothing and any API process may send it.
"""

from __future__ import annotations

import base64
import hmac
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
from sqlalchemy import select, update

from tensorkiln import __version__
from tensorkiln.contract.job import Webhook
from tensorkiln.contract.problem import KilnError
from tensorkiln_service.jobs import lifecycle
from tensorkiln_service.settings import Settings, is_loopback
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

_AT_ONCE = 8
_TIMEOUT_SECONDS = 15
_MAX_PAUSE_SECONDS = 6 * 3600


def check_url(settings: Settings, url: str) -> None:
    if not (settings.webhook_hosts and settings.webhook_secret):
        fix = "Its operator sets TENSORKILN_WEBHOOK_HOSTS and TENSORKILN_WEBHOOK_SECRET."
        raise KilnError("webhook_not_allowed", "This service sends no webhooks.", fix)
    with suppress(httpx.InvalidURL, UnicodeError):
        address = httpx.URL(url)
        is_plain = address.scheme in ("http", "https") and not address.userinfo
        # A host without a port stands for the scheme's own port only.
        if is_plain and address.netloc.decode() in settings.webhook_hosts.lower().split():
            return
    detail = f"The webhook {url[:200]!r} is not an http or https URL on an allowed host and port."
    fix = "Ask the operator to add it to TENSORKILN_WEBHOOK_HOSTS."
    raise KilnError("webhook_not_allowed", detail, fix)


def deliver_due(service: Service) -> None:
    now = time.time()
    due = select(JobRow).where(JobRow.webhook_due <= now, JobRow.finished.is_not(None))
    with service.database.read() as session:
        jobs = session.scalars(due.order_by(JobRow.webhook_due).limit(20 * _AT_ONCE)).all()
    with ThreadPoolExecutor(_AT_ONCE, "webhook") as pool:
        list(pool.map(partial(_deliver, service), jobs))


def _deliver(service: Service, job: JobRow) -> None:
    settings, row = service.settings, update(JobRow).where(JobRow.id == job.id)
    # Moving the time on claims the attempt, and brings it back should this process die.
    claim = row.where(JobRow.webhook_due == job.webhook_due).returning(JobRow.id)
    with service.database.write() as session:
        if not session.scalar(claim.values(webhook_due=time.time() + 4 * _TIMEOUT_SECONDS)):
            return
    hook, due = Webhook.model_validate(job.webhook), None
    hook.attempts += 1
    try:
        status = _send(settings, hook.url, job)
        hook.last_answer = f"HTTP {status}"
    except (httpx.HTTPError, KilnError) as error:
        status, hook.last_answer = 0, str(error)[:300] or type(error).__name__
    if httpx.codes.is_success(status):
        hook.status = "delivered"
    elif status == httpx.codes.GONE or hook.attempts >= settings.webhook_attempts:
        hook.status = "abandoned"
    else:
        pause = min(settings.webhook_retry_seconds * 4 ** (hook.attempts - 1), _MAX_PAUSE_SECONDS)
        due = time.time() + pause * random.uniform(1, 1.2)
    with service.database.write() as session:
        session.execute(row.values(webhook=hook.model_dump(), webhook_due=due))


def _send(settings: Settings, url: str, job: JobRow) -> int:
    check_url(settings, url)  # The operator may have withdrawn the host since.
    shown = lifecycle.describe(job).model_dump(mode="json", exclude={"webhook"})
    data = shown | {"project": job.project}
    body = json.dumps({"type": f"job.{job.status}", "timestamp": shown["finished"], "data": data})
    identifier, moment = f"msg_{job.id}", str(int(time.time()))
    signed = f"{identifier}.{moment}.{body}".encode()
    signatures = (hmac.digest(key, signed, "sha256") for key in settings.webhook_keys)
    headers = {
        "content-type": "application/json",
        "user-agent": f"tensorkiln/{__version__}",
        "webhook-id": identifier,
        "webhook-timestamp": moment,
        "webhook-signature": " ".join(f"v1,{base64.b64encode(s).decode()}" for s in signatures),
    }
    # Streamed, so that the answer's body is never read.
    with httpx.stream(
        "POST",
        url,
        content=body,
        headers=headers,
        timeout=_TIMEOUT_SECONDS,
        follow_redirects=False,
        trust_env=not is_loopback(httpx.URL(url).host),
    ) as answer:
        return answer.status_code
