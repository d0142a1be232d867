global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # A coordinator on this machine, started with FT_METRICS_ADDRESS=127.0.0.1:7461. From another
  # machine it needs TLS and a token: see ../docker/prometheus.yml.
  - job_name: finetuned
    static_configs:
      - targets: ["127.0.0.1:7461"]
