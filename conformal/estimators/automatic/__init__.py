"""`measure = "auto"` and `"classifier"`: a model that is chosen and refitted as examples arrive."""
