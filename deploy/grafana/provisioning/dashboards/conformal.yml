apiVersion: 1
providers:
  - name: conformal-streamer
    type: file
    options:
      path: /etc/grafana/dashboards
