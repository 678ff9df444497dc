"""A converted backbone's start: each convolution is solved, by least squares, to give what the original's does.

A low band blurs what the next layers were trained to read. Gradient descent is slow to undo that, and a linear solve is
not. Both networks go through the same images side by side, a layer at a time, so each fit also mends the errors of the
layers before it.
"""

import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from timm.layers.padding import pad_same
from torch import Tensor, fx, nn

from pacfno.norms import BatchNorm
from pacfno.wavelets.tracing import Trace

MOST_IMAGES = 512
MAP_BYTES = 2**30  # of the largest feature map, for all images; about four such are alive at once
ROWS_A_WEIGHT = 120  # pixels to fit from, for each weight of an output channel
ROUNDING = 1e-4  # of a mean square that was summed in float32, with room to spare
CHUNK = 16

Sum = Callable[[Tensor], Tensor]


@torch.no_grad()
def image_count(backbone: nn.Module, example: Tensor) -> int:
    """How many images fit in memory. `example` is one."""
    sizes = [example.nbytes]
    hooks = [
        module.register_forward_hook(lambda module, inputs, output: sizes.append(output.nbytes))
        for module in backbone.modules()
        if isinstance(module, nn.Conv2d)
    ]
    backbone(example)
    for hook in hooks:
        hook.remove()
    return max(1, min(MOST_IMAGES, MAP_BYTES // max(sizes)))


class Refit:
    """Both networks are in eval mode, with the same weights. `total` sums over ranks, which each have some images."""

    def __init__(self, converted: nn.Module, original: nn.Module, total: Sum) -> None:
        self.trace, self.total = Trace(original), total
        # A conversion keeps every module's name, so the original's graph runs both.
        self.ours, self.theirs = (fx.Interpreter(own, graph=self.trace.nodes[0].graph) for own in (converted, original))

    @torch.no_grad()
    def __call__(self, images: Tensor) -> None:
        self.images = int(self.total(torch.tensor(len(images))))
        fitted = set()
        for side in (self.ours, self.theirs):
            side.env, side.args_iter = {}, iter([images])
        for node in self.trace.nodes:
            if norm := self._norm_after(node):
                self._fit(node, norm)
                fitted.add(norm)
            elif self._is_norm(node) and node not in fitted:
                self._match_statistics(node)
            for side in (self.ours, self.theirs):
                side.env[node] = side.run_node(node)
                for used_up in side.user_to_last_uses.get(node, []):
                    del side.env[used_up]

    def _is_norm(self, node: fx.Node) -> bool:
        return isinstance(module := self.trace.module(node), BatchNorm) and module.track_running_stats

    def _norm_after(self, node: fx.Node) -> fx.Node | None:
        """If this is a plain convolution that one BatchNorm alone reads."""
        conv, users = self.trace.module(node), list(node.users)
        plain = type(conv) in (nn.Conv2d, Conv2dSame) and conv.padding_mode == "zeros"
        if not plain or isinstance(conv.padding, str) or len(users) != 1:
            return None
        once = self.trace.calls[node.target] == self.trace.calls[users[0].target] == 1
        return users[0] if once and self._is_norm(users[0]) else None

    def _shortcut(self, norm: fx.Node) -> fx.Node | None:
        """What the norm's output is added to, if that is known by now."""
        if not isinstance(getattr(self.trace.module(norm), "act", nn.Identity()), nn.Identity):
            return None
        last = norm
        while len(last.users) == 1 and isinstance(self.trace.module(user := next(iter(last.users))), nn.Identity):
            last = user
        sums = (user for user in last.users if user.target in (operator.add, operator.iadd) and len(last.users) == 1)
        return next((own for user in sums for own in user.all_input_nodes if own in self.ours.env), None)

    def _fit(self, node: fx.Node, norm_node: fx.Node) -> None:
        conv, norm = (self.ours.fetch_attr(str(own.target)) for own in (node, norm_node))
        original, shortcut, (source,) = self.trace.module(node), self._shortcut(norm_node), node.all_input_nodes
        gain = (norm.weight if norm.affine else 1) / (norm.running_var + norm.eps).sqrt()
        undo_gain = (gain / (gain.square() + (0.1 * gain.abs().median()).square() + 1e-12))[:, None, None]
        width, low_band = conv.weight[0].numel(), getattr(conv, "low_band_before", nn.Identity())
        gram = conv.weight.new_zeros(conv.groups, width + 1, width + 1)
        cross = conv.weight.new_zeros(conv.groups, width + 1, conv.out_channels // conv.groups)
        for first in range(0, len(self.ours.env[source]), CHUNK):
            chunk = slice(first, first + CHUNK)
            ours, theirs = (side.env[source][chunk] for side in (self.ours, self.theirs))
            ours = low_band(ours)
            # Where the low band comes later, the convolution has lost its stride, and must match at every pixel.
            wanted = (conv if ours.shape == theirs.shape else original).forward(theirs)
            if shortcut and self.ours.env[shortcut].shape[1:] == wanted.shape[1:]:
                wanted = wanted + undo_gain * (self.theirs.env[shortcut][chunk] - self.ours.env[shortcut][chunk])
            patches, targets = _rows(conv, ours, wanted, -(-ROWS_A_WEIGHT * (width + 1) // self.images), seed=first)
            gram.baddbmm_(patches.mT, patches)
            cross.baddbmm_(patches.mT, targets)
        weights, offsets = _solve(self.total(gram), self.total(cross), conv.weight.reshape(conv.groups, -1, width).mT)
        conv.weight.copy_(weights.mT.reshape(conv.weight.shape))
        norm.running_mean.sub_(offsets.flatten()).add_(0 if conv.bias is None else conv.bias)

    def _match_statistics(self, node: fx.Node) -> None:
        """Make the norm give the mean and the variance that the original's does."""
        norm, moments = self.ours.fetch_attr(str(node.target)), []
        for side in (self.ours, self.theirs):
            x = side.env[node.all_input_nodes[0]]
            variance, mean = (own.double() for own in torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
            mean, square = self.total(len(x) * torch.stack([mean, variance + mean.square()])) / self.images
            moments += [mean, (square - mean.square()).clamp(min=0) + norm.eps]
        mean, variance, their_mean, their_variance = moments
        norm.running_mean.copy_(mean + (norm.running_mean - their_mean) * (variance / their_variance).sqrt())
        norm.running_var.mul_(variance / their_variance)


def _rows(conv: nn.Conv2d, x: Tensor, wanted: Tensor, count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """At `count` pixels of each image: (groups, rows, what the kernel reads and a 1), and (groups, rows, outputs)."""
    if isinstance(conv, Conv2dSame):
        x = pad_same(x, list(conv.kernel_size), list(conv.stride), list(conv.dilation))
    down, across = map(int, conv.padding)
    x = F.pad(x, (across, across, down, down))
    for axis, (kernel, stride, dilation) in enumerate(zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)):
        x = x.unfold(2 + axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    pixels = torch.randperm(wanted[0, 0].numel(), generator=torch.Generator().manual_seed(seed), device="cpu")[:count]
    rows, columns = pixels // wanted.shape[3], pixels % wanted.shape[3]
    patches, targets = (
        own[:, :, rows, columns].transpose(1, 2).reshape(len(own) * len(pixels), conv.groups, -1).transpose(0, 1)
        for own in (x, wanted)
    )
    return F.pad(patches, (0, 1), value=1), targets


def _solve(gram: Tensor, cross: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and offsets. Ridge regression towards the best multiple of `start`, the more so the fewer the rows."""
    gram, cross, start, width = gram.double(), cross.double(), start.double(), start.shape[1]
    rows = gram[:, -1:, -1:]
    mean, wanted_mean = gram[:, -1:, :-1] / rows, cross[:, -1:] / rows
    covariance, shared = gram[:, :-1, :-1] / rows - mean.mT @ mean, cross[:, :-1] / rows - mean.mT @ wanted_mean
    # A channel that never varies has a covariance of rounding errors, and must keep its weights.
    floor = ROUNDING * gram.diagonal(dim1=1, dim2=2)[:, None, :-1].mean(2, keepdim=True) / rows + 1e-12
    given, prior = covariance @ start, floor * start.square().sum(1, keepdim=True) + 1e-30
    scale = ((start * shared).sum(1, keepdim=True) + prior) / ((start * given).sum(1, keepdim=True) + prior)
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    diagonal += diagonal.mean(1, keepdim=True) * (1e-3 + width / rows[:, 0]) + floor[:, 0]
    weights = scale * start + torch.linalg.solve(covariance, shared - scale * given)
    return weights, wanted_mean - mean @ weights
