"""Training: the plan of a run, the loop, and what it saves."""
