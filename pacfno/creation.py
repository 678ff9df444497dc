"""From a configuration to a model of the right class."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from pacfno.config import ModelConfig
from pacfno.detector import Detector
from pacfno.model import Classifier, Model
from pacfno.super_resolution import stored_upscalers


def create_model(config: ModelConfig, classes: Sequence[str], tensors: Mapping[str, Tensor] = {}) -> Model:
    """A model with random weights. Only the sr front needs `tensors`, since its networks are recognised by theirs."""
    if config.detector:
        return Detector(config, classes)
    model = Classifier(config, classes)
    return model.super_resolve(stored_upscalers(tensors)) if config.front == "sr" else model
