"""Runs models on data: training, evaluation and the commands."""
