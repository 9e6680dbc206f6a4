"""A shard's history in Kafka: a hash chain of steps, and checkpoints along it."""
