import os
import subprocess
import sys

# OpenBLAS ends its own threads before a fork.
PRELOAD = """
import os
from tensorkiln_compiler import pipeline
pipeline.preload()
if not os.fork():
    os._exit(0)
print(len(os.listdir("/proc/self/task")))
"""


def test_the_fork_servers_imports_leave_no_thread_and_no_file(tmp_path):
    """ONNX Runtime's telemetry would be both."""
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment = kept | {"HOME": str(tmp_path)}
    threads = subprocess.check_output([sys.executable, "-c", PRELOAD], env=environment, text=True)
    assert (int(threads), list(tmp_path.iterdir())) == (1, [])
