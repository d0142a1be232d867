global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: finetuned
    scheme: https
    tls_config:
      ca_file: /keys/ca.pem
    authorization:
      credentials_file: /keys/metrics.token
    static_configs:
      - targets: ["coordinator:7461"]
