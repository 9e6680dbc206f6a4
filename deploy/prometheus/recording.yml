# `source` stays in every rule: a label joined to its prediction counts once under each source.
groups:
  - name: conformal-streamer-recording
    rules:
      - record: type:conformal_trials:rate5m
        expr: sum by (job, shard, type, overflow, source) (rate(conformal_trials_total[5m]))
      - record: type:conformal_errors:rate5m
        expr: sum by (job, shard, type, overflow, source) (rate(conformal_errors_total[5m]))
      - record: type:conformal_expected_errors:rate5m
        expr: sum by (job, shard, type, overflow, source) (rate(conformal_expected_errors_total[5m]))
      - record: type:conformal_multiple:rate5m
        expr: sum by (job, shard, type, overflow, source) (rate(conformal_multiple_total[5m]))
      - record: type:conformal_effective_significance:ratio
        expr: max by (job, shard, type) (conformal_effective_significance / conformal_significance)
      - record: type:conformal_excess_errors:ratio
        expr: |
          max by (job, shard, type) (conformal_excess_errors)
            / on (job, shard) group_left () max by (job, shard) (conformal_error_budget)
      - record: shard:streamer_records:rate5m
        expr: sum by (job, shard) (rate(streamer_records_total[5m]))
      - record: shard:streamer_dead_letters:rate5m
        expr: sum by (job, shard, reason) (rate(streamer_dead_letters_total[5m]))
      - record: shard:streamer_lag_records:sum
        expr: sum by (job, shard) (max by (job, shard, topic) (streamer_lag_records))
      # 1 while any shard is unserved. A job counts for a day after its last scrape.
      - record: job:streamer_unserved:bool
        expr: |
          max by (job) (streamer_shards) > bool
            count by (job) (max by (job, shard) (streamer_shard_state{state="serving"}) == 1)
          or count by (job) (last_over_time(streamer_shards[1d])) > bool 0
          or count by (job) (up{job=~"conformal-streamer.*"}) > bool 0
