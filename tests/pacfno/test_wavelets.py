import itertools

import pytest
import pywt
import torch

from benchmarks.plain import wavelet_matrix
from pacfno import DWT, IDWT, ModelError, WaveletDownsample

NAMES = ["haar", "ch2.2", "ch3.3", "ch5.5", "db2", "db4", "bior1.3", "rbio2.2", "sym5"]
SHAPES = [(9,), (8, 6), (7, 2), (1, 1), (4, 5, 6)]


def noise(*shape):
    return torch.randn(2, 3, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def along(x, matrices):
    for axis, matrix in enumerate(matrices, start=2):
        x = (x.movedim(axis, -1) @ matrix.T).movedim(-1, axis)
    return x


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("haar", [2.8284, 3.5355, 9.8995, 5.6569], [1.4142, 2.1213, -2.8284, -2.8284]),
        ("ch2.2", [2.4749, 3.5355, 7.0711, 6.7175], [1.5910, 3.8891, -5.8336, -4.0659]),
        ("ch3.3", [2.8284, 3.7123, 7.9550, 5.8336], [-1.9003, -3.6902, 3.8007, 3.6460]),
        ("db2", [2.2161, 3.4061, 6.4240, 7.3646], [-1.7678, -2.6043, 5.3126, 3.4061]),
    ],
)
def test_known_answers(name, low, high):
    bands = DWT(name, dims=1)(torch.tensor([[[3.0, 1, 4, 1, 5, 9, 2, 6]]]))
    assert [band.flatten().tolist() for band in bands] == [pytest.approx(b, abs=1e-4) for b in (low, high)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", SHAPES)
def test_zero_boundary_equals_the_papers_matrices(name, shape):
    wavelet, x = pywt.Wavelet(name.replace("ch", "bior")), noise(*shape).requires_grad_()
    choices = list(itertools.product((0, 1), repeat=len(shape)))

    def matrices(filters, choice):
        return [wavelet_matrix(filters[side], length) for side, length in zip(choice, shape, strict=True)]

    expected = tuple(along(x, matrices((wavelet.rec_lo, wavelet.rec_hi), choice)) for choice in choices)
    bands, low = DWT(name, len(shape))(x), WaveletDownsample(name, len(shape))(x)
    torch.testing.assert_close(bands, expected)
    torch.testing.assert_close(low, expected[0])
    torch.testing.assert_close(
        torch.autograd.grad(low.square().sum(), x), torch.autograd.grad(expected[0].square().sum(), x)
    )
    synthesis = (wavelet.dec_lo[::-1], wavelet.dec_hi[::-1])
    rebuilt = sum(
        along(band, [matrix.T for matrix in matrices(synthesis, choice)])
        for band, choice in zip(bands, choices, strict=True)
    )
    torch.testing.assert_close(IDWT(name, len(shape))(bands, size=shape), rebuilt)


@pytest.mark.parametrize("shape", [(16,), (9, 12), (2, 2), (4, 5, 6)])
def test_periodic_boundary_equals_pywavelets_and_reconstructs(shape):
    x, dims = noise(*shape), len(shape)
    for name in pywt.wavelist(kind="discrete") if dims == 1 else [n.replace("ch", "bior") for n in NAMES]:
        dual = {"bior": "rbio", "rbio": "bior"}.get(name[:4], name[:4]) + name[4:]
        oracle = pywt.dwtn(x.numpy(), dual, "periodization", axes=range(2, x.ndim))
        bands = DWT(name, dims, boundary="periodic")(x)
        torch.testing.assert_close(bands, tuple(torch.from_numpy(oracle[key]) for key in sorted(oracle)))
        if name != "dmey":  # an approximation, which reconstructs in no library
            torch.testing.assert_close(IDWT(name, dims, boundary="periodic")(bands, size=shape), x)


@pytest.mark.parametrize("boundary", ["zero", "periodic"])
def test_first_and_second_derivatives(boundary):
    def round_trip(x):
        return IDWT("db2", boundary=boundary)([band**2 for band in DWT("ch2.2", boundary=boundary)(x)])

    x = noise(3, 4)[:1, :1].requires_grad_()
    assert torch.autograd.gradcheck(round_trip, x)
    assert torch.autograd.gradgradcheck(round_trip, x)


def test_backward_under_autocast():
    x = torch.ones(1, 4, 8, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        IDWT("haar")(DWT("haar")(x)).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: DWT("ch2.3"), "unknown wavelet 'ch2.3'.*did you mean"),
        (lambda: DWT("morl"), "unknown wavelet"),
        (lambda: DWT("haar")(torch.zeros(3, 8, 8)), r"\(B, C, N, N\)"),
        (lambda: IDWT("haar")([torch.zeros(1, 1, 2, 2)] * 3), "4 bands"),
        (lambda: IDWT("haar")([torch.zeros(1, 1, 2, 2)] * 4, size=(7, 4)), "cannot come from"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(ModelError, match=words):
        mistake()


@pytest.mark.parametrize("wavelet", ["haar", "ch2.2", "db2", "ch5.5"])
@pytest.mark.parametrize("shape", [(8, 8), (7, 10), (1, 3), (5, 4, 6)])
def test_the_low_bands_gradient_in_bfloat16_is_that_in_float32(wavelet, shape):
    torch.manual_seed(0)
    layer, x = WaveletDownsample(wavelet, len(shape)), torch.randn(2, 3, *shape, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        low = layer(x)
    upstream = torch.randn_like(low)
    expected = torch.autograd.grad(layer(x), x, upstream.float())
    assert low.dtype == torch.bfloat16
    torch.testing.assert_close(torch.autograd.grad(low, x, upstream), expected, atol=0.03, rtol=0.03)
