# A front end, a router, a worker on each of two GPUs, Prometheus and Grafana:
#   export LONGREAD_API_KEY=... LONGREAD_METRICS_KEY=...
#   docker compose -f docker/compose.yaml up --build
# Only the front end and Grafana are published, and only on loopback.
name: longread

x-service: &service
  init: true
  restart: unless-stopped
  volumes: [models:/models]

x-gpu-image: &gpu-image
  build: {context: .., dockerfile: docker/Dockerfile.gpu}

x-worker: &worker
  <<: [*service, *gpu-image]
  command:
    - sglang
    - serve
    - --model-path=${LONGREAD_MODEL:-baidu/Unlimited-OCR}
    - --attention-backend=rswa
    - --host=0.0.0.0
    - --port=30000
  shm_size: 1gb
  healthcheck: &generates
    test:
      - CMD
      - python
      - -c
      - from urllib.request import urlopen; urlopen('http://127.0.0.1:30000/health_generate', timeout=25)
    interval: 15s
    timeout: 30s
    start_period: 30m

services:
  front-end:
    <<: *service
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    environment:
      LONGREAD_BACKEND: http://router:30000
      LONGREAD_API_KEY: ${LONGREAD_API_KEY:?the clients need a key},${LONGREAD_METRICS_KEY:?Prometheus needs a key}
    ports: ["127.0.0.1:8000:8000"]
    volumes: [models:/models, jobs:/data]
    stop_grace_period: 310s # longer than the drain
    depends_on:
      router: {condition: service_healthy}

  router:
    <<: [*service, *gpu-image]
    command:
      - python
      - -m
      - sglang_router.launch_router
      - --policy=round_robin
      - --health-check-timeout-secs=30
      - --host=0.0.0.0
      - --port=30000
      - --worker-urls
      - http://worker-0:30000
      - http://worker-1:30000
    healthcheck: *generates
    depends_on:
      worker-0: {condition: service_healthy}
      worker-1: {condition: service_healthy}

  worker-0:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  worker-1:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v2.53.4
    restart: unless-stopped
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    secrets: [metrics_key]

  grafana:
    image: grafana/grafana:11.6.1
    restart: unless-stopped
    environment: # anyone on this machine may look, and nobody can sign in
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/longread.json
    volumes: ["./grafana:/etc/grafana/provisioning:ro"]
    ports: ["127.0.0.1:3000:3000"]

secrets:
  metrics_key: {environment: LONGREAD_METRICS_KEY}

volumes:
  jobs:
  metrics:
  models:
