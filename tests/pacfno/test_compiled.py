"""The models under torch.compile, as a user's own program would compile them."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pacfno import PACFNO, WaveletDownsample, to_wavecnet
from pacfno.fourier import fft, rivals

SHAPES = [(6, 8), (5, 7), (6, 7), (5, 8), (1, 1), (2, 2)]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def test_a_wavecnet_compiles_as_one_graph_at_any_size():
    network = to_wavecnet(timm.create_model("test_resnet"), "ch2.2").eval().requires_grad_(False)
    compiled = copy.deepcopy(network)
    compiled.compile(backend="aot_eager", fullgraph=True)
    for side in (32, 48):  # the second makes the sizes symbolic
        x = torch.rand(2, 3, side, side)
        torch.testing.assert_close(compiled(x), network(x))


def test_layers_compile_with_torchs_default_of_dynamic_shapes():
    layers = [PACFNO(16, identity=False), WaveletDownsample("haar"), WaveletDownsample("ch2.2")]
    for layer in layers:
        compiled = torch.compile(layer.eval().requires_grad_(False), backend="eager", fullgraph=True)
        for side in (4, 10):
            x = torch.rand(2, 3, side, side)
            torch.testing.assert_close(compiled(x), layer(x))


def asymmetry(bins, width):
    """Of complex bins: how far the first and Nyquist columns are from their own conjugates."""
    columns = bins[..., [0, width // 2] if width % 2 == 0 else [0]]
    return (columns - columns[..., -torch.arange(bins.shape[-2]), :].conj()).abs().max()


@pytest.mark.parametrize("shape", SHAPES)
def test_symmetrising_gives_a_real_images_spectrum_and_changes_nothing_on_a_cpu(shape):
    bins = torch.randn(2, shape[0], shape[1] // 2 + 1, 2, dtype=torch.float64)
    symmetric, image = fft.hermitian(bins, shape[1]), fft.irfft2(bins, shape)
    assert asymmetry(torch.view_as_complex(symmetric), shape[1]) == 0 < asymmetry(torch.view_as_complex(bins), shape[1])
    torch.testing.assert_close(fft.irfft2(symmetric, shape), image)
    torch.testing.assert_close(fft.rfft2(image), symmetric)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_fft_operators_have_the_right_gradients(shape):
    x = torch.randn(2, *shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(torch.ops.pacfno.rfft2, x)
    bins = torch.randn_like(fft.rfft2(x), requires_grad=True)
    assert torch.autograd.gradcheck(lambda bins: torch.ops.pacfno.irfft2(bins, shape[1]), bins)


@pytest.mark.parametrize(("make", "side"), [(PACFNO, 4), (PACFNO, 10), (PACFNO, 16), (rivals.afno, 6)])
def test_every_inverse_fft_of_a_compiled_front_gets_hermitian_input(make, side, monkeypatch):
    front, seen, irfft2 = make(16), [], torch.fft.irfft2
    for parameter in front.parameters():
        nn.init.normal_(parameter, std=0.3)

    def spy(bins, s, norm):
        seen.append(asymmetry(bins, s[1]))
        return irfft2(bins, s, norm=norm)

    monkeypatch.setattr(torch.fft, "irfft2", spy)
    x = torch.randn(2, 3, side, side, requires_grad=True)
    expected = front(x)
    assert max(seen) > 1e-4
    seen.clear()
    output = torch.compile(front, backend="eager", fullgraph=True)(x)
    output.square().sum().backward()
    assert len(seen) >= 2 and max(seen) == 0
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("device", "symmetrised"), [("cpu", False), ("meta", True)])
def test_an_eager_front_symmetrises_everywhere_but_on_a_cpu(device, symmetrised):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    front = PACFNO(16).to(device)
    with Recorder():
        front(torch.zeros(2, 3, 16, 16, device=device))
    assert (torch.ops.aten.flip.default in calls) == symmetrised


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shape", [(32, 32), (33, 33), (64, 64), (128, 128), (224, 224), (299, 299)])
def test_cufft_agrees_with_the_cpu_on_bins_that_are_not_hermitian(shape):
    bins = torch.randn(4, shape[0], shape[1] // 2 + 1, 2) / shape[0]
    torch.testing.assert_close(fft.irfft2(bins.cuda(), shape).cpu(), fft.irfft2(bins, shape), atol=1e-4, rtol=1e-4)
