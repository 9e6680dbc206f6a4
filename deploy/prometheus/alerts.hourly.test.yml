# Tests that span days, evaluated hourly to be quick. See alerts.test.yml.
rule_files: [recording.yml, alerts.yml]
evaluation_interval: 1h

tests:
  - name: a week without labels warns before any prediction expires
    interval: 1h
    input_series:
      - { series: 'streamer_pending_predictions{shard="0"}', values: 1+1x180 }
      - { series: 'streamer_label_delay_seconds_count{shard="0"}', values: 0x180 }
      - { series: 'streamer_pending_predictions{shard="1"}', values: 1+1x180 }
      - { series: 'streamer_label_delay_seconds_count{shard="1"}', values: 0x80 1x100 }
    alert_rule_test:
      - { alertname: ConformalNoLabels, eval_time: 6d }
      - alertname: ConformalNoLabels
        eval_time: 175h
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: No prediction of shard 0 is joined to a label, so none is evaluated.
              runbook: docs/runbook.md#conformalnolabels
