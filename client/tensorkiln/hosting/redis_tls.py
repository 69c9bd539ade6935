"""`rediss://`: the server's certificate and host name are always checked."""

from __future__ import annotations

import ssl
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode

from tensorkiln.contract.problem import KilnError

_SCHEME = "rediss://"


def with_checks(url: str, ca_file: Path | None = None) -> str:
    """The checks go into the URL, since its options override all others, in kombu and in redis."""
    if not url.startswith(_SCHEME):
        return url
    address, _, query = url.partition("?")
    options = dict(parse_qsl(query)) | {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}
    if ca_file:
        options["ssl_ca_certs"] = str(ca_file.absolute())
    return f"{address}?{urlencode(options, quote_via=quote)}"


def require_trusted(url: str | None) -> None:
    """Refuses a wrong certificate. A server that is only down may come back, so it passes."""
    if not url or not url.startswith(_SCHEME):
        return
    import redis

    try:
        with redis.Redis.from_url(url, socket_timeout=2, socket_connect_timeout=2) as server:
            server.ping()
    except redis.RedisError as error:
        if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
            detail = f"The Redis server's certificate is refused: {cause.verify_message}"
            fix = "Name the server as its certificate does, and for a private CA set"
            fix += " TENSORKILN_REDIS_CA_FILE."
            raise KilnError("redis_untrusted", f"{detail.rstrip('.')}.", fix) from None
