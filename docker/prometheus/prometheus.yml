global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: longread
    authorization: {credentials_file: /run/secrets/metrics_key}
    static_configs:
      - targets: ["front-end:8000"]
