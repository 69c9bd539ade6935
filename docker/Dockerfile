# Targets: api, cpu-worker, cuda-worker. Build from the repository's root.
FROM python:3.11-slim AS installed
ENV PATH=/opt/tensorkiln/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY client client
COPY service service
COPY worker worker
RUN python -m venv /opt/tensorkiln
RUN pip install --constraint constraints.txt .

FROM installed AS installed-with-torch
# PyTorch only reads and checks models here, so an index with its CPU build saves gigabytes.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --constraint constraints.txt ".[torch,old-cuda]"

FROM python:3.11-slim AS base
ENV PATH=/opt/tensorkiln/bin:$PATH
RUN useradd --uid 10001 --create-home tensorkiln && install --directory --owner tensorkiln /data
WORKDIR /home/tensorkiln

FROM base AS api
COPY --from=installed /opt/tensorkiln /opt/tensorkiln
USER 10001
ENV TENSORKILN_HOST=0.0.0.0 TENSORKILN_PORT=8000 TENSORKILN_DATA_DIR=/data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s CMD ["python", "-c", "import os, httpx; httpx.get('http://127.0.0.1:%s/readyz' % os.environ['TENSORKILN_PORT'], trust_env=False).raise_for_status()"]
CMD ["tensorkiln", "serve", "--workers", "0"]

FROM base AS cpu-worker
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists
COPY --from=installed-with-torch /opt/tensorkiln /opt/tensorkiln
USER 10001
ENV TENSORKILN_CACHE_DIR=/data
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s CMD ["tensorkiln", "worker", "--check"]
CMD ["tensorkiln", "worker"]

# NVRTC and the CUDA runtime come from PyPI, and NVIDIA's container toolkit adds the driver.
FROM cpu-worker AS cuda-worker
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
