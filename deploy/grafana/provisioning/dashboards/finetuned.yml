apiVersion: 1
providers:
  - name: Finetuned
    folder: Finetuned
    type: file
    options:
      path: /etc/grafana/dashboards
