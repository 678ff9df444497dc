"""Configuration: the schemas, dotted keys, and reading recipes."""
