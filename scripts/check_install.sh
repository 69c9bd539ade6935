#!/usr/bin/env bash
# Installs a wheel, then the committed tree by git URL, into a fresh environment without PyTorch.
# Each must serve and compile outside the checkout.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; wait; rm -rf "$work"' EXIT

cd "$repo"
.venv/bin/python -m build --wheel --outdir "$work" >/dev/null
.venv/bin/python - "$work" <<'PYTHON'
import pathlib, sys, torch
from tests.tiny_models import linear
pathlib.Path(sys.argv[1], "model.onnx").write_bytes(linear().model)
torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), f"{sys.argv[1]}/model.pt2")
PYTHON
.venv/bin/python -m venv "$work/env"
cd "$work"
export TENSORKILN_CACHE_DIR="$work/cache"

for source in "$work"/*.whl "git+file://$repo"; do
  echo "== $source"
  export TENSORKILN_DATA_DIR=$(mktemp -d -p "$work")
  env/bin/pip install --quiet "$source"
  env/bin/tensorkiln compile model.onnx --target native
  env/bin/tensorkiln serve --port 0 >banner &
  server=$!
  until url=$(grep -o 'http://[0-9.:]*' banner); do kill -0 "$server"; sleep 0.2; done
  env/bin/tensorkiln compile model.onnx --target h100 --server "$url"
  env/bin/python -c 'import sys, httpx; httpx.get(sys.argv[1], trust_env=False).raise_for_status()' "$url"
  (env/bin/tensorkiln compile model.pt2 --target native --server "$url" 2>&1 || true) | grep torch_not_installed
  kill "$server"; wait "$server"; server=; rm banner
  env/bin/pip uninstall --quiet --yes tensorkiln
done
echo "Both installs work."
