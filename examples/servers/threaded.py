"""An HTTP server whose requests run at once, each on a model of its own.

python threaded.py model.so [PORT] [MODELS]
curl localhost:8080 -d '{"x": [[1, 2, 3, 4, 5, 6, 7, 8]]}'
"""

import json
import os
import queue
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tensorkiln

MOST_BYTES = 16 << 20
idle: queue.LifoQueue = queue.LifoQueue()


def predict(inputs: dict) -> dict:
    model = idle.get()
    try:
        return {name: array.tolist() for name, array in model.run(inputs).items()}
    finally:
        idle.put(model)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 <= length <= MOST_BYTES:
                raise ValueError(f"The body must have at most {MOST_BYTES} bytes.")
            status, answer = 200, predict(dict(json.loads(self.rfile.read(length))))
        except (tensorkiln.KilnError, ValueError, TypeError) as error:
            status, answer = 400, {"error": str(error)}
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    library, *numbers = sys.argv[1:]
    port, count = map(int, [*numbers, *[8080, os.cpu_count() or 1][len(numbers) :]])
    # They share the weights and one pool of threads, which a lone request has to itself.
    for _ in range(count):
        idle.put(tensorkiln.load(library))
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
