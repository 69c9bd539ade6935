import json
import subprocess
import sys

SCRIPT = """
import logging, sys
from tensorkiln.hosting.logs import configure_logging
configure_logging(sys.argv[1], "info")
logging.info("node %s", "a\\nerror forged\\x1b[2J", extra={"job": "j1"})
"""


def logged(style):
    command = [sys.executable, "-c", SCRIPT, style]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    return line


def test_a_name_from_a_model_stays_text_on_one_line_with_the_jobs_id():
    assert logged("text").endswith(r"node a\nerror forged\x1b[2J job=j1")
    assert json.loads(logged("auto"))["job"] == "j1"
