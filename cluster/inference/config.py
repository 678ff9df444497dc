"""Every key of a prediction. The docstrings are what `--help` shows."""

from pydantic import PositiveFloat, PositiveInt, field_validator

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
    csv: str | None = None
    """A file, local or s3://, to write the predictions to. The command then prints no table."""
    trust_code: bool = False
    """Let a model file import the backbone or front of your own that it names."""

    @field_validator("csv")
    @classmethod
    def _is_csv(cls, name: str | None) -> str | None:
        if name is not None and not name.lower().endswith(".csv"):  # or `--csv *.jpg` would overwrite an image
            raise ValueError(f"{name} should end in .csv")
        return name
