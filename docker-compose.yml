# The four secrets have no defaults. docs/operations.md shows how to make them.
name: tensorkiln

x-service: &service
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *service
  environment:
    TENSORKILN_SERVER: http://api:8000
    TENSORKILN_TOKEN: ${TENSORKILN_WORKER_TOKEN:?}
    TENSORKILN_BROKER_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/0
  # Longer than TENSORKILN_DRAIN_SECONDS.
  stop_grace_period: 75s
  depends_on:
    api: {condition: service_healthy}

services:
  api:
    <<: *service
    build: {context: ., dockerfile: docker/Dockerfile, target: api}
    environment:
      TENSORKILN_ADMIN_TOKEN: ${TENSORKILN_ADMIN_TOKEN:?}
      TENSORKILN_WORKER_TOKEN: ${TENSORKILN_WORKER_TOKEN:?}
      TENSORKILN_DATABASE_URL: postgresql://tensorkiln:${POSTGRES_PASSWORD:?}@postgres:5432/tensorkiln
      TENSORKILN_BROKER_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/0
      TENSORKILN_TUNING_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/1
    ports: ["${TENSORKILN_LISTEN:-127.0.0.1:8000}:8000"]
    volumes: ["blobs:/data"]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}

  cpu-worker:
    <<: *worker
    build: {context: ., dockerfile: docker/Dockerfile, target: cpu-worker}

  cuda-worker:
    <<: *worker
    build: {context: ., dockerfile: docker/Dockerfile, target: cuda-worker}
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    volumes: ["redis:/data"]
    healthcheck: {test: [CMD, redis-cli, -e, ping], interval: 5s}

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: tensorkiln
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, tensorkiln], interval: 5s}

volumes:
  blobs:
  redis:
  postgres:
