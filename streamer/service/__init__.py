"""The service: a worker that serves its assigned shards."""
