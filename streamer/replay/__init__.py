"""Replays recorded events through the Engine, and sends files to Kafka."""
