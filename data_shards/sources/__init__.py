"""One small reader for each layout that data sets come in. All give a `Source`."""
