"""Sweeps: Ray Tune and Optuna over runs of the one training loop."""
