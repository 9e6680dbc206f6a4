# promtool test rules deploy/prometheus/alerts.test.yml
#
# In each test shard 0 (or job "bad") must fire, while the other series are near the threshold and must not.
rule_files: [recording.yml, alerts.yml]
evaluation_interval: 1m

tests:
  - name: decided objects without labels warn, and a sample of labels doesn't
    interval: 1m
    input_series:
      - { series: 'conformal_label_rate_ratio{shard="0"}', values: 0x70 }
      - { series: 'conformal_label_rate_ratio{shard="1"}', values: 0x40 0.01x29 }
    alert_rule_test:
      - { alertname: ConformalDecisionsUnlabelled, eval_time: 55m }
      - alertname: ConformalDecisionsUnlabelled
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Decided objects of shard 0 get no labels, so its error rates are unknown.
              runbook: docs/runbook.md#conformaldecisionsunlabelled

  - name: a label that stays provisional warns, and one that is soon established doesn't
    interval: 1m
    input_series:
      - { series: 'conformal_provisional_examples{shard="0", label="spma"}', values: 1x70 }
      - { series: 'conformal_provisional_examples{shard="0", label="new"}', values: 1+1x17 stale }
    alert_rule_test:
      - { alertname: ConformalProvisionalLabel, eval_time: 55m }
      - alertname: ConformalProvisionalLabel
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0", label: spma }
            exp_annotations:
              summary: The new label spma has no guarantee yet (shard 0).
              runbook: docs/runbook.md#conformalprovisionallabel

  - name: a sustained calibration alarm pages, and a brief one doesn't
    interval: 1m
    input_series:
      - { series: 'conformal_alarm{shard="0", alarm="calibration", type="7"}', values: 1x10 0x5 }
      - { series: 'conformal_alarm{shard="0", alarm="calibration", type="1"}', values: 0x7 1x3 0x4 }
      - { series: 'conformal_alarm{shard="0", alarm="drift", type="2"}', values: 1x15 }
    alert_rule_test:
      - { alertname: ConformalTypeMiscalibrated, eval_time: 4m }
      - alertname: ConformalTypeMiscalibrated
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "0", type: "7" }
            exp_annotations:
              summary: Type 7 exceeds its significance level (shard 0).
              runbook: docs/runbook.md#conformaltypemiscalibrated
      - { alertname: ConformalTypeMiscalibrated, eval_time: 12m }

  - name: a calibration alarm pages beyond the error budget, and warns within it
    interval: 1m
    input_series:
      - { series: 'conformal_error_budget{shard="0"}', values: 50x10 }
      - { series: 'conformal_alarm{shard="0", alarm="calibration", type="beyond"}', values: 1x10 }
      - { series: 'conformal_excess_errors{shard="0", type="beyond"}', values: 60x10 }
      - { series: 'conformal_alarm{shard="0", alarm="calibration", type="within"}', values: 1x10 }
      - { series: 'conformal_excess_errors{shard="0", type="within"}', values: 49x10 }
      - { series: 'conformal_excess_errors{shard="0", type="quiet"}', values: 15x10 }
    alert_rule_test:
      - alertname: ConformalTypeMiscalibrated
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "0", type: beyond }
            exp_annotations:
              summary: Type beyond exceeds its significance level (shard 0).
              runbook: docs/runbook.md#conformaltypemiscalibrated
      - alertname: ConformalLevelLowered
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0", type: within }
            exp_annotations:
              summary: Type within has wider regions to compensate for drift (shard 0).
              runbook: docs/runbook.md#conformallevellowered

  - name: a low effective level warns, and one that stays near 0 pages
    interval: 1m
    input_series:
      - { series: 'conformal_significance{shard="0", type="spent"}', values: 0.05x40 }
      - { series: 'conformal_effective_significance{shard="0", type="spent"}', values: 0.001x40 }
      - { series: 'conformal_significance{shard="0", type="recovering"}', values: 0.05x40 }
      - { series: 'conformal_effective_significance{shard="0", type="recovering"}', values: 0.001x20 0.01x19 }
      - { series: 'conformal_significance{shard="0", type="healthy"}', values: 0.05x40 }
      - { series: 'conformal_effective_significance{shard="0", type="healthy"}', values: 0.02x40 }
    alert_rule_test:
      - { alertname: ConformalLevelLowered, eval_time: 4m }
      - alertname: ConformalLevelLowered
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0", type: spent }
            exp_annotations:
              summary: Type spent has wider regions to compensate for drift (shard 0).
              runbook: docs/runbook.md#conformallevellowered
          - exp_labels: { severity: warning, shard: "0", type: recovering }
            exp_annotations:
              summary: Type recovering has wider regions to compensate for drift (shard 0).
              runbook: docs/runbook.md#conformallevellowered
      - { alertname: ConformalErrorBudgetSpent, eval_time: 25m }
      - alertname: ConformalErrorBudgetSpent
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "0", type: spent }
            exp_annotations:
              summary: Type spent keeps its error rate only at a level near 0 (shard 0).
              runbook: docs/runbook.md#conformalerrorbudgetspent

  - name: a decision limit warns once it has stayed under a quarter of its value
    interval: 1m
    input_series:
      - { series: 'conformal_decision_max_error_rate{shard="0"}', values: 0.02x10 }
      - { series: 'conformal_decision_effective_max_error_rate{shard="0"}', values: 0x10 }
      - { series: 'conformal_decision_max_error_rate{shard="0", label="approve"}', values: 0.01x10 }
      - { series: 'conformal_decision_effective_max_error_rate{shard="0", label="approve"}', values: 0.002x10 }
      - { series: 'conformal_decision_max_error_rate{shard="0", label="decline"}', values: 0.01x10 }
      - { series: 'conformal_decision_effective_max_error_rate{shard="0", label="decline"}', values: 0.004x10 }
    alert_rule_test:
      - { alertname: ConformalDecisionLimitLowered, eval_time: 4m }
      - alertname: ConformalDecisionLimitLowered
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Decisions erred above their limit, so fewer are made (shard 0).
              runbook: docs/runbook.md#conformaldecisionlimitlowered
          - exp_labels: { severity: warning, shard: "0", label: approve }
            exp_annotations:
              summary: Decisions for approve erred above their limit, so fewer are made (shard 0).
              runbook: docs/runbook.md#conformaldecisionlimitlowered

  - name: drift warns for one type and for all, once two evaluations see it
    interval: 1m
    input_series:
      - { series: 'conformal_alarm{shard="0", alarm="drift", type="3"}', values: 0 1 1 0 }
      - { series: 'conformal_alarm{shard="0", alarm="pooled_drift"}', values: 0 1 1 0 }
      - { series: 'conformal_alarm{shard="1", alarm="drift", type="3"}', values: 0 0 1 0 }
      - { series: 'conformal_alarm{shard="1", alarm="calibration", type="3"}', values: 1x3 }
    alert_rule_test:
      - alertname: ConformalDrift
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0", alarm: drift, type: "3" }
            exp_annotations:
              summary: Examples of type 3 have drifted (shard 0).
              runbook: docs/runbook.md#conformaldrift
          - exp_labels: { severity: warning, shard: "0", alarm: pooled_drift }
            exp_annotations:
              summary: Examples of all types pooled have drifted (shard 0).
              runbook: docs/runbook.md#conformaldrift
      - { alertname: ConformalDrift, eval_time: 3m }

  - name: sustained input drift warns, and a brief one doesn't
    interval: 1m
    input_series:
      - { series: 'conformal_alarm{shard="0", alarm="input_drift"}', values: 0 1 1 0 }
      - { series: 'conformal_alarm{shard="1", alarm="input_drift"}', values: 0 0 1 0 }
    alert_rule_test:
      - alertname: ConformalInputDrift
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: The objects of shard 0 have drifted.
              runbook: docs/runbook.md#conformalinputdrift
      - { alertname: ConformalInputDrift, eval_time: 3m }

  - name: twelve alarms an hour are too many for a slow stream, but not for a fast one
    interval: 1m
    input_series:
      - { series: 'conformal_alarms_raised_total{shard="0", alarm="drift"}', values: 0+0.2x70 }
      - { series: 'streamer_records_total{shard="0"}', values: 0+600x70 }
      - { series: 'conformal_alarms_raised_total{shard="1", alarm="drift"}', values: 0+0.2x70 }
      - { series: 'streamer_records_total{shard="1"}', values: 0+300000x70 }
    alert_rule_test:
      - { alertname: ConformalAlarmsAboveBudget, eval_time: 20m }
      - alertname: ConformalAlarmsAboveBudget
        eval_time: 70m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Shard 0 raises more alarms than the false alarm budget allows.
              runbook: docs/runbook.md#conformalalarmsabovebudget

  - name: predictions that all expire warn, and a labelled sample doesn't
    interval: 1m
    input_series:
      - { series: 'streamer_expired_predictions_total{shard="0"}', values: 0+100x400 }
      - { series: 'streamer_label_delay_seconds_count{shard="0"}', values: 0x400 }
      - { series: 'streamer_expired_predictions_total{shard="1"}', values: 0+100x400 }
      - { series: 'streamer_label_delay_seconds_count{shard="1"}', values: 0+1x400 }
    alert_rule_test:
      - { alertname: ConformalNoLabels, eval_time: 5h }
      - alertname: ConformalNoLabels
        eval_time: 390m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: No prediction of shard 0 is joined to a label, so none is evaluated.
              runbook: docs/runbook.md#conformalnolabels

  - name: rejections of all reasons count together, and an idle shard doesn't fire
    interval: 1m
    input_series:
      - { series: 'streamer_records_total{shard="0"}', values: 0+100x10 }
      - { series: 'streamer_dead_letters_total{shard="0", reason="malformed"}', values: 0+30x10 }
      - { series: 'streamer_dead_letters_total{shard="0", reason="bad_field"}', values: 0+30x10 }
      - { series: 'streamer_records_total{shard="1"}', values: 0+100x10 }
      - { series: 'streamer_dead_letters_total{shard="1", reason="malformed"}', values: 0+45x10 }
      - { series: 'streamer_records_total{shard="2"}', values: 9x10 }
      - { series: 'streamer_dead_letters_total{shard="2", reason="malformed"}', values: 9x10 }
    alert_rule_test:
      - { alertname: StreamerMostRecordsRejected, eval_time: 4m }
      - alertname: StreamerMostRecordsRejected
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "0" }
            exp_annotations:
              summary: Shard 0 sends most of its input to the dead letter topic.
              runbook: docs/runbook.md#streamermostrecordsrejected

  - name: many late or sampled-out labels warn, and a few don't
    interval: 1m
    input_series:
      - { series: 'streamer_label_delay_seconds_count{shard="0"}', values: 0+1000x40 }
      - { series: 'streamer_dead_letters_total{shard="0", reason="late_label"}', values: 0+20x40 }
      - { series: 'streamer_unsampled_labels_total{shard="0"}', values: 0+40x40 }
      - { series: 'streamer_label_delay_seconds_count{shard="1"}', values: 0+1000x40 }
      - { series: 'streamer_dead_letters_total{shard="1", reason="late_label"}', values: 0+5x40 }
      - { series: 'streamer_dead_letters_total{shard="1", reason="malformed"}', values: 0+50x40 }
      - { series: 'streamer_unsampled_labels_total{shard="1"}', values: 0+100x40 }
    alert_rule_test:
      - { alertname: StreamerLabelsLate, eval_time: 25m }
      - { alertname: StreamerLabelsSampledOut, eval_time: 25m }
      - alertname: StreamerLabelsLate
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Labels on shard 0 arrive after their predictions have expired.
              runbook: docs/runbook.md#streamerlabelslate
      - alertname: StreamerLabelsSampledOut
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "1" }
            exp_annotations:
              summary: Shard 1 has no room for the predictions that its labels refer to.
              runbook: docs/runbook.md#streamerlabelssampledout

  - name: many orphaned labels warn, and a few don't
    interval: 1m
    input_series:
      - { series: 'streamer_orphaned_labels_total{shard="0"}', values: 0+10x40 }
      - { series: 'streamer_label_delay_seconds_count{shard="0"}', values: 0+100x40 }
      - { series: 'streamer_orphaned_labels_total{shard="1"}', values: 0+4x40 }
      - { series: 'streamer_label_delay_seconds_count{shard="1"}', values: 0+100x40 }
    alert_rule_test:
      - { alertname: StreamerLabelsOrphaned, eval_time: 20m }
      - alertname: StreamerLabelsOrphaned
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Labels on shard 0 expire without a matching object.
              runbook: docs/runbook.md#streamerlabelsorphaned

  - name: a growing lag warns, and one that is small or shrinking doesn't
    interval: 1m
    input_series:
      - { series: 'streamer_lag_records{shard="0", topic="objects"}', values: 20000+100x30 }
      - { series: 'streamer_lag_records{shard="1", topic="objects"}', values: 900000-1000x30 }
      - { series: 'streamer_lag_records{shard="2", topic="objects"}', values: 0+100x30 }
    alert_rule_test:
      - { alertname: StreamerFallingBehind, eval_time: 10m }
      - alertname: StreamerFallingBehind
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Shard 0 has a high lag that is not decreasing.
              runbook: docs/runbook.md#streamerfallingbehind

  - name: losing every worker pages, and losing one doesn't
    interval: 1m
    input_series:
      - { series: 'up{job="conformal-streamer-bad", instance="a"}', values: 0x10 }
      - { series: 'up{job="conformal-streamer", instance="a"}', values: 0x10 }
      - { series: 'up{job="conformal-streamer", instance="b"}', values: 1x10 }
      - { series: 'up{job="unrelated"}', values: 0x10 }
    alert_rule_test:
      - { alertname: StreamerDown, eval_time: 4m }
      - alertname: StreamerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, job: conformal-streamer-bad }
            exp_annotations: &down
              summary: Prometheus can't scrape any worker.
              runbook: docs/runbook.md#streamerdown
      # The target series are absent.
      - alertname: StreamerDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: *down

  - name: no ready worker pages, and one ready worker doesn't
    interval: 1m
    input_series:
      - { series: 'streamer_ready{job="bad", instance="a"}', values: 0x20 }
      - { series: 'streamer_ready{job="good", instance="a"}', values: 0x20 }
      - { series: 'streamer_ready{job="good", instance="b"}', values: 1x20 }
    alert_rule_test:
      - { alertname: StreamerNotReady, eval_time: 4m }
      - alertname: StreamerNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, job: bad }
            exp_annotations:
              summary: No worker is ready.
              runbook: docs/runbook.md#streamernotready

  - name: a stopped shard pages, and a recovering one doesn't
    interval: 1m
    input_series:
      - { series: 'streamer_shard_state{shard="0", state="stopped"}', values: 0 1x4 }
      - { series: 'streamer_shard_state{shard="1", state="stopped"}', values: 0x5 }
      - { series: 'streamer_shard_state{shard="1", state="recovering"}', values: 1x5 }
    alert_rule_test:
      - { alertname: StreamerShardStopped, eval_time: 0m }
      - alertname: StreamerShardStopped
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "0" }
            exp_annotations:
              summary: Shard 0 has stopped and needs an operator.
              runbook: docs/runbook.md#streamershardstopped

  - name: a shard without a worker pages, and a handover doesn't
    interval: 1m
    input_series:
      - { series: 'streamer_shards{job="bad"}', values: 2x20 }
      - { series: 'streamer_shard_state{job="bad", shard="0", state="serving"}', values: 1x20 }
      - { series: 'streamer_shards{job="idle"}', values: 1x20 }
      - { series: 'streamer_shards{job="good"}', values: 1x20 }
      - series: streamer_shard_state{job="good", instance="a", shard="0", state="serving"}
        values: 1x16 stale
      - series: streamer_shard_state{job="good", instance="b", shard="0", state="serving"}
        values: _x17 0x1 1x2
    alert_rule_test:
      - { alertname: StreamerShardUnserved, eval_time: 4m }
      - alertname: StreamerShardUnserved
        eval_time: 19m
        exp_alerts:
          - exp_labels: { severity: critical, job: bad }
            exp_annotations: &unserved
              summary: At least one shard was unserved for over a quarter of the last 15 minutes.
              runbook: docs/runbook.md#streamershardunserved
          - exp_labels: { severity: critical, job: idle }
            exp_annotations: *unserved

  - name: a crash loop pages, and a single restart doesn't
    interval: 1m
    input_series:
      # This worker serves one minute in three, and the next one exits before each scrape.
      - { series: 'streamer_shards{job="bad"}', values: 1 1 stale 1 1 stale 1 1 stale 1 1 stale 1 }
      - series: streamer_shard_state{job="bad", shard="0", state="serving"}
        values: 0 1 stale 0 1 stale 0 1 stale 0 1 stale 0
      - { series: 'up{job="conformal-streamer-exits"}', values: 0x12 }
      - { series: 'streamer_shards{job="good"}', values: 1x5 stale 1x6 }
      - series: streamer_shard_state{job="good", shard="0", state="serving"}
        values: 1x5 stale 0 1x5
    alert_rule_test:
      - { alertname: StreamerShardUnserved, eval_time: 3m }
      - alertname: StreamerShardUnserved
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, job: bad }
            exp_annotations: *unserved
          - exp_labels: { severity: critical, job: conformal-streamer-exits }
            exp_annotations: *unserved

  - name: a job whose targets disappear pages, although another job is up
    interval: 1m
    input_series:
      - { series: 'streamer_shards{job="bad"}', values: 1x5 stale }
      - { series: 'streamer_shard_state{job="bad", shard="0", state="serving"}', values: 1x5 stale }
      - { series: 'up{job="conformal-streamer"}', values: 1x60 }
      - { series: 'streamer_shards{job="conformal-streamer"}', values: 1x60 }
      - series: streamer_shard_state{job="conformal-streamer", shard="0", state="serving"}
        values: 1x60
    alert_rule_test:
      - alertname: StreamerShardUnserved
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: critical, job: bad }
            exp_annotations: *unserved

  - name: frequent restarts page, unless they are another program's
    interval: 1m
    input_series:
      - { series: 'process_start_time_seconds{job="bad"}', values: 0+60x10 }
      - { series: 'streamer_shards{job="bad"}', values: 1x10 }
      - { series: 'process_start_time_seconds{job="good"}', values: 0 1 2 3x7 }
      - { series: 'streamer_shards{job="good"}', values: 1x10 }
      - { series: 'process_start_time_seconds{job="unrelated"}', values: 0+60x10 }
    alert_rule_test:
      - { alertname: StreamerRestarting, eval_time: 3m }
      - alertname: StreamerRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, job: bad }
            exp_annotations:
              summary: A worker has restarted more than three times in 15 minutes.
              runbook: docs/runbook.md#streamerrestarting

  - name: repeated failures warn, and a broker's restart doesn't
    interval: 1m
    input_series:
      - { series: 'streamer_failures_total{job="bad", kind="commit"}', values: 0+1x30 }
      - { series: 'streamer_failures_total{job="good", kind="commit"}', values: 0x9 20x20 }
    alert_rule_test:
      - { alertname: StreamerKeepsFailing, eval_time: 15m }
      - alertname: StreamerKeepsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: bad, kind: commit }
            exp_annotations:
              summary: Workers have repeated commit failures.
              runbook: docs/runbook.md#streamerkeepsfailing

  - name: a feature that disappears warns, and one that was always sparse doesn't
    interval: 1m
    input_series:
      - { series: 'conformal_feature_records_total{shard="0"}', values: 100000+100x40 }
      - { series: 'conformal_feature_missing_total{shard="0", feature="age"}', values: 0x9 100+100x30 }
      - { series: 'conformal_feature_missing_total{shard="0", feature="gust"}', values: 90000+90x40 }
    alert_rule_test:
      - { alertname: ConformalFeatureMissing, eval_time: 25m }
      - alertname: ConformalFeatureMissing
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0", feature: age }
            exp_annotations:
              summary: The feature age is missing far more often than before (shard 0).
              runbook: docs/runbook.md#conformalfeaturemissing

  - name: an old checkpoint warns until the next is written
    interval: 1m
    input_series:
      - { series: 'streamer_checkpoint_age_seconds{shard="0"}', values: 94000+60x20 0x5 }
      - { series: 'streamer_checkpoint_age_seconds{shard="1"}', values: 86400+60x25 }
    alert_rule_test:
      - alertname: StreamerCheckpointStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Shard 0 has over a day of steps without a checkpoint.
              runbook: docs/runbook.md#streamercheckpointstale
      - { alertname: StreamerCheckpointStale, eval_time: 22m }

  - name: a failed fit warns for an hour
    interval: 1m
    input_series:
      - { series: 'streamer_failed_fits_total{shard="0"}', values: 0x9 1x80 }
      - { series: 'streamer_failed_fits_total{shard="1"}', values: 0x90 }
    alert_rule_test:
      - alertname: StreamerFitFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: A fit failed on shard 0.
              runbook: docs/runbook.md#streamerfitfailed
      - { alertname: StreamerFitFailed, eval_time: 80m }

  - name: one pending fit warns after two hours, and a series of fits doesn't
    interval: 1m
    input_series:
      - { series: 'streamer_pending_fits{shard="0"}', values: 1x130 }
      - { series: 'streamer_activated_fits_total{shard="0"}', values: 3x130 }
      - { series: 'streamer_pending_fits{shard="1"}', values: 1x130 }
      - { series: 'streamer_activated_fits_total{shard="1"}', values: 0+1x130 }
    alert_rule_test:
      - { alertname: StreamerFitStuck, eval_time: 110m }
      - alertname: StreamerFitStuck
        eval_time: 125m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations:
              summary: Shard 0 has waited for a fit for over two hours.
              runbook: docs/runbook.md#streamerfitstuck
