PYTHON ?= python3
EXTRAS ?= torch,old-cuda,dev
TEST_JOBS ?= 2
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INSTALLED := .venv/.installed
# With no ARGS, a benchmark also runs its part for GPUs where there is a card.
WITH_GPU := $(if $(ARGS),,$(shell command -v nvidia-smi))
# Tests and benchmarks import ONNX Runtime themselves.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: test-long bench-portable test-portable conformance detector zoo zoo-tiny zoo-decoders bench-cpu bench-decode bench-gpu bench-int8 bench-load bench-operators bench-builds bench-serving demo serve test test-integrations test-lowest lint format openapi install-check chaos bench-service

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

serve: $(INSTALLED)
	$(BIN)/tensorkiln serve $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -ra -n $(TEST_JOBS) --dist loadfile -m "not long" $(ARGS)

test-long: $(INSTALLED)
	$(BIN)/pytest -ra -n $(TEST_JOBS) -m long $(ARGS)

# These tools pin other versions than ours, so they get an environment of their own.
test-integrations: .venv/triton
	test -x .venv/integrations/bin/python || $(PYTHON) -m venv .venv/integrations
	.venv/integrations/bin/pip install --quiet mlflow onnx onnxruntime openapi-python-client
	.venv/integrations/bin/pip install --quiet fastembed piper-tts
	.venv/integrations/bin/pip install --quiet "./client[load]"
	PYTHONPATH=.venv/triton $(BIN)/pytest -ra tests/integrations $(ARGS)

# Only the server in NVIDIA's wheel is used. Its Python package would pin an old NumPy.
.venv/triton: | $(INSTALLED)
	$(PIP) --target $@ "tritonclient[http]"
	$(PIP) --no-deps --target $@ nvidia-pytriton

# Each dependency at the lower bound that pyproject.toml gives it.
test-lowest:
	test -x .venv/lowest/bin/python || $(PYTHON) -m venv .venv/lowest
	$(PYTHON) scripts/write_lowest.py > .venv/lowest/constraints.txt
	.venv/lowest/bin/pip install --quiet -c .venv/lowest/constraints.txt --editable ".[$(EXTRAS)]"
	.venv/lowest/bin/pytest -ra -n $(TEST_JOBS) --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

openapi: $(INSTALLED)
	$(BIN)/python scripts/write_openapi.py

install-check: $(INSTALLED)
	scripts/check_install.sh

conformance: $(INSTALLED)
	$(BIN)/python -m tests.conformance --page docs/operators.md $(ARGS)

# Beside a CPU-only PyTorch, PyPI's torchvision would break every other use of transformers.
.venv/vision: | $(INSTALLED)
	$(PIP) --editable ".[torch,zoo]"
	$(PIP) --no-deps --target $@ timm torchvision

zoo: .venv/vision
	PYTHONPATH=.venv/vision $(BIN)/python -m tests.zoo $(ARGS)

zoo-tiny: .venv/vision
	PYTHONPATH=.venv/vision $(BIN)/python -m tests.zoo.tiny $(ARGS)

zoo-decoders: $(INSTALLED)
	$(BIN)/python -m tests.zoo.tiny.decoders $(ARGS)

test-portable: $(INSTALLED)
	$(BIN)/python -m pytest -p tests.other_targets --targets opencl,vulkan tests/compiler/frontends/test_cases.py $(ARGS)

detector: $(INSTALLED)
	$(BIN)/python -m tests.detector $(ARGS)

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos --jobs 200 $(ARGS)

bench-service: $(INSTALLED)
	$(BIN)/python -m benchmarks.service_latency
	$(BIN)/python -m benchmarks.service_load
	$(BIN)/python -m benchmarks.service_records

bench-gpu: $(INSTALLED)
	$(PIP) --editable ".[torch,bench-gpu]"
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench-portable: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu.portable $(ARGS)

bench-cpu: $(INSTALLED)
	$(PIP) --editable ".[torch,bench-cpu]"
	$(BIN)/python -m benchmarks.cpu $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.operators --workloads)

bench-int8: $(INSTALLED)
	$(PIP) --editable ".[torch,bench-cpu]"
	$(BIN)/python -m benchmarks.int8 $(ARGS)
	$(if $(WITH_GPU),$(BIN)/python -m benchmarks.gpu.int8)

bench-decode: $(INSTALLED)
	$(BIN)/python -m benchmarks.decode $(ARGS)
	$(if $(WITH_GPU),$(BIN)/python -m benchmarks.decode.gpu)

bench-operators: $(INSTALLED)
	$(PIP) --editable ".[torch,bench-cpu]"
	$(BIN)/python -m benchmarks.operators $(ARGS)
	$(if $(WITH_GPU),$(BIN)/python -m benchmarks.operators.gpu)

bench-builds: $(INSTALLED)
	$(BIN)/python -m benchmarks.build_growth $(ARGS)

bench-serving: .venv/triton
	$(PIP) --editable ".[torch,zoo]"
	PYTHONPATH=.venv/triton $(BIN)/python -m benchmarks.serving $(ARGS)

bench-load: $(INSTALLED)
	$(BIN)/python -m benchmarks.deployment $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[$(EXTRAS)]"
	touch $@
