"""All communication with Kafka, with guards for where its client loses data or hangs."""
