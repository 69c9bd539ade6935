"""The ONNX front end."""

import os

# On import, ONNX Runtime starts a thread that reports to Microsoft. That would be in the worker's
# fork server, which is not confined, and must have no threads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
