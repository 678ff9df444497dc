"""How to read a source, for every command that takes one. The docstrings are what `--help` shows."""

from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

Column = Annotated[str, Field(coerce_numbers_to_str=True)]


class SourceOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    image_column: Column | None = None
    """The column of a label table or parquet file that has the images, by name or counted from 1."""
    label_column: Column | None = None
    """The column that has the labels."""
    group_column: Column | None = None
    """A column such as a patient or a video. Each group stays on one side of the split."""
    classes: str | None = None
    """Names for numbered classes: a file with one a line, or imagenet."""
    white_level: PositiveFloat | None = None
    """The value of white in images deeper than 8 bits, such as 4095 for 12 bits."""

    def source_options(self) -> dict[str, Any]:
        """Those that are set, without the further keys of a subclass."""
        return self.model_dump(include=set(SourceOptions.model_fields), exclude_none=True)

    def recorded(self) -> dict[str, Any]:
        """For a manifest, which gets published, and so names no folder of this machine."""
        return self.source_options() | ({"classes": self.classes.rpartition("/")[2]} if self.classes else {})


NO_OPTIONS = SourceOptions()


class Request(NamedTuple):
    """All that decides how a source becomes a shard set."""

    options: SourceOptions = NO_OPTIONS
    layout: str | None = None
    short_side: int | None = None
    seed: int = 0
    skip_bad: bool = False
