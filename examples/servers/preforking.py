"""A WSGI application for a server that loads the model once and then forks its workers.

MODEL=model.so gunicorn --preload --workers 4 --bind 127.0.0.1:8080 preforking:application
curl localhost:8080 -d '{"x": [[1, 2, 3, 4, 5, 6, 7, 8]]}'
"""

import json
import os
from collections.abc import Callable

import tensorkiln

MOST_BYTES = 16 << 20
# Each process has its own pool, so one thread for each of as many workers as there are cores.
model = tensorkiln.load(os.environ["MODEL"], threads=int(os.environ.get("MODEL_THREADS", "1")))


def application(environ: dict, start_response: Callable) -> list[bytes]:
    try:
        length = int(environ.get("CONTENT_LENGTH") or 0)
        if length > MOST_BYTES:
            raise ValueError(f"The body must have at most {MOST_BYTES} bytes.")
        outputs = model.run(dict(json.loads(environ["wsgi.input"].read(length))))
        status, answer = "200 OK", {name: array.tolist() for name, array in outputs.items()}
    except (tensorkiln.KilnError, ValueError, TypeError) as error:
        status, answer = "400 Bad Request", {"error": str(error)}
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
