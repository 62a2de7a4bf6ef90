apiVersion: 1
providers:
  - {name: Longread, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
