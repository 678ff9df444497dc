"""The wavelet layers alone, forward and backward, beside dense matrices and beside ptwt."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ptwt
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.plain import PlainLowBand, plain_dwt, plain_idwt
from benchmarks.timing import DEVICE, heading, in_turn, row, speed_ratio
from pacfno import DWT, IDWT, WaveletDownsample

BATCH = 128 if DEVICE.type == "cuda" else 8
PTWT = {1: (ptwt.wavedec, ptwt.waverec), 2: (ptwt.wavedec2, ptwt.waverec2), 3: (ptwt.wavedec3, ptwt.waverec3)}


def both_ways(layer: Callable[[Any], Any], inputs: Any) -> Callable[[], object]:
    """`inputs`, and what `layer` gives, may be any nesting of tensors."""
    gradients = [torch.randn_like(output) for output in tree_leaves(layer(inputs))]

    def run() -> None:
        outputs = layer(tree_map(lambda x: x.detach().requires_grad_(), inputs))
        torch.autograd.backward(tree_leaves(outputs), gradients)

    return run


def maps(shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The same values in each rival's own layout: ours is channels-last from two dimensions on, as in a model."""
    x = torch.randn(BATCH, *shape, device=DEVICE)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if len(shape) > 2 else x, x


def against_peers(ours: Callable[[], object], dense: Callable[[], object], library: Callable[[], object]) -> list[str]:
    times = in_turn({"ours": ours, "dense": dense, "ptwt": library}, 3)
    return [speed_ratio(times["ours"], times[peer]) for peer in ("dense", "ptwt")]


def label(wavelet: str, shape: Sequence[int]) -> str:
    return f"`{wavelet}`, {' × '.join(map(str, shape))}"


def main() -> None:
    heading("2D low band", "Of dense matrices", "Of ptwt")
    for wavelet in ("haar", "ch2.2", "ch3.3", "db4"):
        for shape in ((64, 112, 112), (512, 14, 14)):
            own, x = maps(shape)
            split = partial(ptwt.wavedec2, wavelet=wavelet.replace("ch", "rbio"), level=1, mode="zero")
            rivals = both_ways(WaveletDownsample(wavelet), own), both_ways(PlainLowBand(wavelet), x)
            row(label(wavelet, shape), *against_peers(*rivals, both_ways(lambda x, split=split: split(x)[0], x)))
    heading("All bands", "DWT, of dense matrices", "Of ptwt", "IDWT, of dense matrices", "Of ptwt")
    for shape in ((64, 1024), (64, 56, 56), (16, 32, 32, 32)):
        for wavelet in ("haar", "db4"):
            dims, (own, x) = len(shape) - 1, maps(shape)
            splits = (
                DWT(wavelet, dims),
                partial(plain_dwt, wavelet),
                partial(PTWT[dims][0], wavelet=wavelet, level=1, mode="zero"),
            )
            merges = IDWT(wavelet, dims), partial(plain_idwt, wavelet), partial(PTWT[dims][1], wavelet=wavelet)
            bands = [split(values) for split, values in zip(splits, (own, x, x), strict=True)]
            forward, inverse = map(both_ways, splits, (own, x, x)), map(both_ways, merges, bands)
            row(label(wavelet, shape), *against_peers(*forward), *against_peers(*inverse))
