"""The one place in `cluster` that imports Ray."""
