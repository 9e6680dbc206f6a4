"""A deterministic state machine without I/O. An event passes through it in one direction.

| stage         | module                                                |
|---------------|-------------------------------------------------------|
| validate      | event_processor, validation, schema_resetter          |
| deduplicate   | event_processor, resend_filter, copy_detector         |
| advance time  | timers                                                |
| batch or join | batcher, label_joiner; they fill the operation_buffer |
| score         | operation_executor, which calls `conformal.model`     |
| apply levels  | level_adapter                                         |
| decide        | outlier_ranking, decision_maker                       |
| evaluate      | evaluation, counters, alarm_monitor                   |
| emit          | prediction_builder, step_output                       |
"""

# Raise it whenever the same events would give any other output. The Engine follows the version in
# its settings, so that the journals of earlier releases still replay bit for bit.
SEMANTICS = 2
KNOWN_SEMANTICS = range(1, SEMANTICS + 1)
