"""Errors about data and storage. Each message names the cause and the cure."""


class DataError(Exception):
    """Data is missing, damaged or not in a form that can be read."""


class MissingFile(DataError):
    """There is no file, or S3 key, of that name."""


class UnknownWhiteLevel(DataError):
    """A deep image does not say which of its values is white."""


class TransientError(DataError):
    """Unlike the others, this may pass by itself, so a run retries after it."""


class Unreachable(TransientError):
    """Storage did not answer."""
