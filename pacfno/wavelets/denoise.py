"""The WaveCNet paper's denoising of an input image."""

import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.wavelets.layers import DWT, IDWT


class WaveletDenoise(nn.Module):
    """One level of the DWT, a soft threshold on the high bands, and the IDWT, for (B, C, h, w) in [0, 1].

    The boundary is periodic, so that a threshold of 0 changes nothing.
    """

    def __init__(self, wavelet: str = "haar", threshold: float = 0.1) -> None:
        super().__init__()
        self.threshold = threshold
        self.split, self.merge = DWT(wavelet, boundary="periodic"), IDWT(wavelet, boundary="periodic")

    def forward(self, images: Tensor) -> Tensor:
        low, *highs = self.split(images)
        shrunk = [F.softshrink(high, self.threshold) for high in highs]
        return self.merge([low, *shrunk], images.shape[-2:]).clamp(0, 1)
