"""The WaveCNet paper's six attacks, as measures of robustness. Images are in [0, 1], and so are strengths."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Predictor = Callable[[Tensor], Tensor]  # images -> logits, in eval mode


@dataclass(frozen=True)
class SignAttack:
    """Steps along the sign of the loss's gradient, staying within `epsilon` of the image in every pixel."""

    epsilon: float
    steps: int
    step_size: float
    start: str = "image"  # or "uniform", anywhere in the bound; or "sign", a random step of half of it
    least_likely: bool = False  # towards the least likely class, not away from the true one

    def __call__(self, model: Predictor, images: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        """`noise` is uniform in [−1, 1], and shaped like `images`."""
        low, high = (images - self.epsilon).clamp(min=0), (images + self.epsilon).clamp(max=1)
        if self.least_likely:
            with torch.no_grad():
                labels = model(images).argmin(dim=1)
        offset = {"image": 0 * noise, "uniform": noise, "sign": noise.sign() / 2}[self.start]
        x = (images + self.epsilon * offset).clamp(low, high)
        for _ in range(self.steps):
            with torch.enable_grad():
                loss = F.cross_entropy(model(x.requires_grad_()).float(), labels, reduction="sum")
                (gradient,) = torch.autograd.grad(-loss if self.least_likely else loss, x)
            x = (x.detach() + self.step_size * gradient.sign()).clamp(low, high)
        return x


@dataclass(frozen=True)
class CarliniWagner:
    """Minimises ‖x − image‖² + weight · (the true class's lead) with Adam, at one fixed weight."""

    steps: int = 50
    weight: float = 1.0
    lr: float = 0.01

    def __call__(self, model: Predictor, images: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        """The nearest misclassified image that was found, or else the image itself."""
        w = torch.atanh((2 * images - 1) * (1 - 1e-6)).requires_grad_()
        optimizer = torch.optim.Adam([w], self.lr)
        best, nearest = images.clone(), images.new_full((len(images),), torch.inf)
        for _ in range(self.steps):
            with torch.enable_grad():
                x = (w.tanh() + 1) / 2
                logits, distance = model(x).float(), (x - images).square().flatten(1).sum(dim=1)
                rival = logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
                lead = logits.gather(1, labels[:, None])[:, 0] - rival
                (w.grad,) = torch.autograd.grad((distance + self.weight * lead.clamp(min=0)).sum(), w)
            better = (lead < 0) & (distance < nearest)
            nearest = torch.where(better, distance.detach(), nearest)
            best = torch.where(better[:, None, None, None], x.detach(), best)
            optimizer.step()
        return best


def create_attack(name: str, epsilon: float, steps: int | None = None) -> SignAttack | CarliniWagner:
    """`steps` applies to the iterative attacks: by default 10, and 50 for Carlini–Wagner."""
    if name == "cw":
        return CarliniWagner(steps or CarliniWagner.steps)
    steps = steps or 10
    step_size = min(epsilon, 2.5 * epsilon / steps)
    return {
        "fgsm": SignAttack(epsilon, 1, epsilon),
        "ifgsm": SignAttack(epsilon, steps, step_size),
        "iterll": SignAttack(epsilon, steps, step_size, least_likely=True),
        "rfgsm": SignAttack(epsilon, 1, epsilon / 2, start="sign"),
        "pgd": SignAttack(epsilon, steps, step_size, start="uniform"),
    }[name]
