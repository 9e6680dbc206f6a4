"""Configuration, in order of precedence: flags, environment, file, defaults."""
