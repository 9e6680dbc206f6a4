global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

# To send notifications, configure your Alertmanager:
# alerting:
#   alertmanagers:
#     - static_configs:
#         - targets: ["alertmanager:9093"]

scrape_configs:
  # One job for each application. StreamerDown matches job names with this prefix.
  - job_name: conformal-streamer
    static_configs:
      - targets: ["streamer:9464"]
