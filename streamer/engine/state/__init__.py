"""The Engine's stores, and the schema in which checkpoints hold them."""
