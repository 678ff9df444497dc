"""Fronts that work in the frequency domain, and the resampling that they share."""
