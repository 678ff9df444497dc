"""Every key of a prediction. The docstrings are what `--help` shows."""

from pydantic import PositiveFloat, PositiveInt

from cluster.config.training import Fraction
from pacfno.config import Section


class PredictionConfig(Section):
    top: PositiveInt = 3
    """Top-k classes to give for each image."""
    least_score: Fraction = 0.5
    """Score threshold for a detector's boxes."""
    white_level: PositiveFloat | None = None
    """The value of white in images deeper than 8 bits; by default that of the training data."""
    draw: str | None = None
    """Folder in which to write each image with its boxes."""
