"""Errors about data and storage. Each message names the cause and the cure."""


class DataError(Exception):
    """Data is missing, damaged or not in a form that can be read."""


class MissingFile(DataError):
    """There is no file, or S3 key, of that name."""


class Unreachable(DataError):
    """Storage did not answer. Unlike the others, this may pass by itself."""
