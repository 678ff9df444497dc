"""PAC-FNO and the low band alone, beside their equations written plainly and beside ptwt."""

from collections.abc import Callable
from functools import partial

import ptwt
import torch
from torch import Tensor

from benchmarks.plain import PlainLowBand, PlainPACFNO
from benchmarks.timing import DEVICE, heading, in_turn, row, speed_ratio
from pacfno import PACFNO, WaveletDownsample

BATCH = 128 if DEVICE.type == "cuda" else 16


def both_ways(layer: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], object]:
    gradient = torch.randn_like(layer(x))
    return lambda: layer(x.detach().requires_grad_(x.requires_grad)).backward(gradient)


def main() -> None:
    heading("PAC-FNO alone, of the plain equations", "Forward and backward", "Inference at batch 1")
    for stages, branches in ((1, 2), (2, 4)):
        for resolution in (32, 128, 224):
            fast, x = (
                PACFNO(224, stages, branches).to(DEVICE),
                torch.randn(BATCH, 3, resolution, resolution, device=DEVICE),
            )
            rivals = {"ours": fast, "plain": PlainPACFNO(fast)}
            training = in_turn({name: both_ways(front, x) for name, front in rivals.items()})
            with torch.no_grad():
                inference = in_turn({name: partial(front.eval(), x[:1]) for name, front in rivals.items()})
            row(
                f"({stages}, {branches}), {resolution} px",
                speed_ratio(*training.values()),
                speed_ratio(*inference.values()),
            )
    heading("2D low band, forward and backward", "Of dense matrices", "Of ptwt")
    for wavelet in ("haar", "ch2.2", "ch3.3", "db4"):
        for channels, side in ((64, 112), (512, 14)):
            x = torch.randn(BATCH, channels, side, side, device=DEVICE, requires_grad=True)
            times = in_turn(
                {
                    "ours": both_ways(WaveletDownsample(wavelet), x.contiguous(memory_format=torch.channels_last)),
                    "dense": both_ways(PlainLowBand(wavelet), x),
                    "ptwt": both_ways(partial(_ptwt_low_band, wavelet.replace("ch", "rbio")), x),
                }
            )
            row(
                f"`{wavelet}`, {channels} × {side}²",
                *(speed_ratio(times["ours"], times[peer]) for peer in ("dense", "ptwt")),
            )


def _ptwt_low_band(wavelet: str, x: Tensor) -> Tensor:
    return ptwt.wavedec2(x, wavelet, level=1, mode="zero")[0]
