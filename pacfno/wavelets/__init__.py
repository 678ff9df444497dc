"""Wavelet transforms as layers, and the conversion of a CNN to a WaveCNet."""
