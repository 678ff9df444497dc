"""Tries a user's loss and transform once, so that a mistake is found before any worker starts."""

import torch
from torch import Tensor

from cluster.config.training import Config
from cluster.errors import RunError
from pacfno.parts import callable_part


def check_transform(name: str) -> None:
    transform, wanted = callable_part(name), "take a uint8 tensor (3, h, w) and give one"
    with torch.random.fork_rng(devices=[]):
        try:
            image = transform(torch.full((3, 224, 224), 128, dtype=torch.uint8))
        except Exception as error:
            raise RunError(f"{name} should {wanted}, and raised {error!r}") from error
    if not (isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) == 3):
        raise RunError(f"{name} should {wanted}, not {_described(image)}; leave scaling and normalising to the model")


def check_loss(config: Config, classes: int) -> None:
    assert config.loss
    if config.augment.label_smoothing:
        raise RunError(f"augment.label_smoothing does nothing with the loss {config.loss}; set it to 0")
    own, wanted = callable_part(config.loss), "take logits and targets, and give their mean loss or each sample's"
    logits, targets = torch.zeros(2, classes, requires_grad=True), torch.tensor([0, classes - 1])
    if config.augment.mixup or config.augment.cutmix:
        targets = torch.nn.functional.one_hot(targets, classes).float()
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        try:
            loss = (own.cpu() if isinstance(own, torch.nn.Module) else own)(logits, targets)
        except Exception as error:
            raise RunError(f"{config.loss} should {wanted}, and raised {error!r}") from error
    if not (isinstance(loss, Tensor) and loss.shape[:1] in ((), (2,)) and loss.requires_grad):
        raise RunError(f"{config.loss} should {wanted} with a gradient, not {_described(loss)}")


def _described(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
