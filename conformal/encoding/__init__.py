"""Named features that are numbers, categories or missing, and their encoding as vectors."""
