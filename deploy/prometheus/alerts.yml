# Each `runbook` is a section of docs/runbook.md, and alerts.test.yml shows when each alert fires.
groups:
  - name: conformal-streamer-guarantee
    rules:
      # A faster stream has more false alarms per hour, but they also clear sooner.
      # Errors within the budget keep the guarantee. With fixed levels there is no budget.
      - alert: ConformalTypeMiscalibrated
        expr: |
          max by (job, shard, type) (conformal_alarm{alarm="calibration"}) == 1
            unless type:conformal_excess_errors:ratio <= 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Type {{ $labels.type }} exceeds its significance level (shard {{ $labels.shard }}).
          runbook: docs/runbook.md#conformaltypemiscalibrated

      - alert: ConformalErrorBudgetSpent
        expr: type:conformal_effective_significance:ratio < 0.05
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: Type {{ $labels.type }} keeps its error rate only at a level near 0 (shard {{ $labels.shard }}).
          runbook: docs/runbook.md#conformalerrorbudgetspent

      - alert: ConformalLevelLowered
        expr: |
          type:conformal_effective_significance:ratio < 0.25 or (
            max by (job, shard, type) (conformal_alarm{alarm="calibration"}) == 1
              and type:conformal_excess_errors:ratio <= 1
          )
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Type {{ $labels.type }} has wider regions to compensate for drift (shard {{ $labels.shard }}).
          runbook: docs/runbook.md#conformallevellowered

      - alert: ConformalDecisionLimitLowered
        expr: |
          min by (job, shard, label) (
            conformal_decision_effective_max_error_rate / conformal_decision_max_error_rate
          ) < 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Decisions{{ with $labels.label }} for {{ . }}{{ end }} erred above their limit, so fewer are made (shard {{ $labels.shard }}).
          runbook: docs/runbook.md#conformaldecisionlimitlowered

      - alert: ConformalDrift
        expr: max by (job, shard, alarm, type) (conformal_alarm{alarm=~"drift|pooled_drift"}) == 1
        for: 15s
        labels: { severity: warning }
        annotations:
          summary: Examples of {{ with $labels.type }}type {{ . }}{{ else }}all types pooled{{ end }} have drifted (shard {{ $labels.shard }}).
          runbook: docs/runbook.md#conformaldrift

      - alert: ConformalProvisionalLabel
        expr: max by (job, shard, label) (conformal_provisional_examples) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The new label {{ $labels.label }} has no guarantee yet (shard {{ $labels.shard }}).
          runbook: docs/runbook.md#conformalprovisionallabel

      # Compared with the lifetime share, so that a feature that was always sparse stays silent.
      - alert: ConformalFeatureMissing
        expr: |
          sum by (job, shard, feature) (increase(conformal_feature_missing_total[15m]))
            / on (job, shard) group_left ()
              (sum by (job, shard) (increase(conformal_feature_records_total[15m])) > 100)
          - max by (job, shard, feature) (conformal_feature_missing_total)
            / on (job, shard) group_left () max by (job, shard) (conformal_feature_records_total)
          > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The feature {{ $labels.feature }} is missing far more often than before (shard {{ $labels.shard }}).
          runbook: docs/runbook.md#conformalfeaturemissing

      - alert: ConformalInputDrift
        expr: max by (job, shard) (conformal_alarm{alarm="input_drift"}) == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: The objects of shard {{ $labels.shard }} have drifted.
          runbook: docs/runbook.md#conformalinputdrift

      # A fast stream can raise and clear an alarm between two scrapes.
      - alert: ConformalAlarmsAboveBudget
        expr: |
          sum by (job, shard) (increase(conformal_alarms_raised_total[1h]))
            > 5 + 2 * 3600 * sum by (job, shard) (avg_over_time(shard:streamer_records:rate5m[1h])) / 1e6
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} raises more alarms than the false alarm budget allows.
          runbook: docs/runbook.md#conformalalarmsabovebudget

      - alert: ConformalDecisionsUnlabelled
        expr: max by (job, shard) (conformal_label_rate_ratio) == 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Decided objects of shard {{ $labels.shard }} get no labels, so its error rates are unknown.
          runbook: docs/runbook.md#conformaldecisionsunlabelled

      - alert: ConformalNoLabels
        expr: |
          sum by (job, shard) (rate(streamer_expired_predictions_total[1h])) > 0
            unless sum by (job, shard) (rate(streamer_label_delay_seconds_count[1h])) > 0
          or (
            sum by (job, shard) (streamer_pending_predictions offset 7d) > 0
              and sum by (job, shard) (streamer_pending_predictions) > 0
              unless sum by (job, shard) (rate(streamer_label_delay_seconds_count[7d])) > 0
          )
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: No prediction of shard {{ $labels.shard }} is joined to a label, so none is evaluated.
          runbook: docs/runbook.md#conformalnolabels

  - name: conformal-streamer-input
    rules:
      - alert: StreamerMostRecordsRejected
        expr: |
          sum by (job, shard) (shard:streamer_dead_letters:rate5m) > 0.5 * shard:streamer_records:rate5m
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Shard {{ $labels.shard }} sends most of its input to the dead letter topic.
          runbook: docs/runbook.md#streamermostrecordsrejected

      - alert: StreamerLabelsLate
        expr: |
          sum by (job, shard) (rate(streamer_dead_letters_total{reason="late_label"}[6h]))
            > 0.01 * sum by (job, shard) (rate(streamer_label_delay_seconds_count[6h]))
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Labels on shard {{ $labels.shard }} arrive after their predictions have expired.
          runbook: docs/runbook.md#streamerlabelslate

      - alert: StreamerLabelsSampledOut
        expr: |
          sum by (job, shard) (rate(streamer_unsampled_labels_total[6h]))
            > 0.05 * sum by (job, shard) (rate(streamer_label_delay_seconds_count[6h]))
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} has no room for the predictions that its labels refer to.
          runbook: docs/runbook.md#streamerlabelssampledout

      - alert: StreamerLabelsOrphaned
        expr: |
          sum by (job, shard) (rate(streamer_orphaned_labels_total[15m]))
            > 0.05 * sum by (job, shard) (rate(streamer_label_delay_seconds_count[15m]))
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Labels on shard {{ $labels.shard }} expire without a matching object.
          runbook: docs/runbook.md#streamerlabelsorphaned

      - alert: StreamerFallingBehind
        expr: |
          shard:streamer_lag_records:sum > 10000 and deriv(shard:streamer_lag_records:sum[10m]) >= 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} has a high lag that is not decreasing.
          runbook: docs/runbook.md#streamerfallingbehind

  - name: conformal-streamer-service
    rules:
      - alert: StreamerDown
        expr: |
          max by (job) (up{job=~"conformal-streamer.*"}) == 0
            or absent(up{job=~"conformal-streamer.*"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Prometheus can't scrape any worker.
          runbook: docs/runbook.md#streamerdown

      - alert: StreamerNotReady
        expr: max by (job) (streamer_ready) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No worker is ready.
          runbook: docs/runbook.md#streamernotready

      - alert: StreamerShardStopped
        expr: max by (job, shard) (streamer_shard_state{state="stopped"}) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Shard {{ $labels.shard }} has stopped and needs an operator.
          runbook: docs/runbook.md#streamershardstopped

      # The share of the last 15 minutes, in 60 samples: each restart would reset a long `for`.
      - alert: StreamerShardUnserved
        expr: sum_over_time(job:streamer_unserved:bool[15m:15s]) / 60 > 0.25
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: At least one shard was unserved for over a quarter of the last 15 minutes.
          runbook: docs/runbook.md#streamershardunserved

      # A worker that crashes and restarts between two scrapes always appears to be serving.
      - alert: StreamerRestarting
        expr: |
          max by (job) (
            changes(process_start_time_seconds[15m]) and last_over_time(streamer_shards[15m])
          ) > 3
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A worker has restarted more than three times in 15 minutes.
          runbook: docs/runbook.md#streamerrestarting

      - alert: StreamerKeepsFailing
        expr: sum by (job, kind) (increase(streamer_failures_total[15m])) > 5
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: Workers have repeated {{ $labels.kind }} failures.
          runbook: docs/runbook.md#streamerkeepsfailing

      - alert: StreamerFitFailed
        expr: sum by (job, shard) (increase(streamer_failed_fits_total[1h])) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: A fit failed on shard {{ $labels.shard }}.
          runbook: docs/runbook.md#streamerfitfailed

      - alert: StreamerFitStuck
        expr: |
          max by (job, shard) (streamer_pending_fits) > 0
          unless sum by (job, shard) (increase(streamer_activated_fits_total[10m])) > 0
        for: 2h
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} has waited for a fit for over two hours.
          runbook: docs/runbook.md#streamerfitstuck

      # A shard with new steps writes a checkpoint at least once a day.
      - alert: StreamerCheckpointStale
        expr: max by (job, shard) (streamer_checkpoint_age_seconds) > 26 * 3600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Shard {{ $labels.shard }} has over a day of steps without a checkpoint.
          runbook: docs/runbook.md#streamercheckpointstale
