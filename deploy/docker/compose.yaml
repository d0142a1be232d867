# A coordinator, a worker with this machine's GPUs, Prometheus and Grafana. See docs/operations.md.
name: finetuned

x-finetuned: &finetuned
  image: finetuned
  build:
    context: ../..
    dockerfile: deploy/docker/Dockerfile
  restart: unless-stopped
  # Long enough for the jobs to checkpoint.
  stop_grace_period: 10m

services:
  # Makes the certificate and tokens once, and gives each service only its own.
  init:
    <<: *finetuned
    restart: "no"
    user: "0"
    working_dir: /var/lib/finetuned
    command:
      - sh
      - -ec
      - |
        [ -e tls/server.pem ] || ft-server init --host coordinator
        chown -R 1000:1000 .
        install -o 1000 -m 0400 tls/ca.pem worker.token /worker-keys
        install -o 65534 -m 0400 tls/ca.pem metrics.token /metrics-keys
    volumes:
      - home:/var/lib/finetuned
      - worker-keys:/worker-keys
      - metrics-keys:/metrics-keys

  coordinator:
    <<: *finetuned
    command: [ft-server, --listen=0.0.0.0:7460, --metrics=0.0.0.0:7461, --storage=/storage]
    depends_on:
      init: {condition: service_completed_successfully}
    ports: ["127.0.0.1:7460:7460"]
    volumes:
      - home:/var/lib/finetuned
      - storage:/storage

  worker:
    <<: *finetuned
    command:
      - ft-worker
      - --server=coordinator:7460
      - --name=compose
      - --token-file=/keys/worker.token
      - --ca-file=/keys/ca.pem
    depends_on: [coordinator]
    # NCCL passes tensors between ranks through shared memory.
    shm_size: 8gb
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    volumes:
      - worker-keys:/keys:ro
      - storage:/storage

  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    depends_on: [coordinator]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics-keys:/keys:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  home:
  storage:
  worker-keys:
  metrics-keys:
  prometheus:
  grafana:
