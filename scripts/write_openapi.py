"""Writes openapi/openapi.json from the service's routes."""

import json
from pathlib import Path

from tensorkiln_service.app import openapi_document

path = Path(__file__).parents[1] / "openapi" / "openapi.json"
path.write_text(json.dumps(openapi_document(), indent=2) + "\n")
