"""Audits and explanations, recomputed from the journal. Nothing here writes to Kafka."""
