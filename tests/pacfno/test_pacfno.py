import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.plain import PlainPACFNO
from pacfno import PACFNO, ModelError
from pacfno.fourier.resample import spectrum, synthesise


def scrambled(size, stages, branches):
    torch.manual_seed(0)
    front = PACFNO(size, stages, branches).double()
    with torch.no_grad():
        for parameter in front.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return front


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("stages", "branches"), [(1, 1), (1, 2), (2, 3)])
@pytest.mark.parametrize(
    ("size", "shape"),
    [
        (16, (16, 16)),
        (16, (8, 8)),
        (16, (7, 10)),
        (15, (15, 15)),
        (15, (14, 5)),
        (16, (16, 6)),
        (16, (4, 16)),
        (8, (1, 2)),
        (24, (8, 7)),
        (25, (5, 6)),
    ],
)
def test_outputs_and_gradients_equal_the_equations(size, shape, stages, branches, training):
    fast = scrambled(size, stages, branches).train(training)
    plain = PlainPACFNO(fast)
    x = torch.randn(3, 3, *shape, dtype=torch.float64, requires_grad=True)
    probe = torch.randn(3, 3, size, size, dtype=torch.float64)
    ours, theirs = fast(x), plain(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, [x, *fast.parameters()], probe),
        torch.autograd.grad(theirs, [x, *plain.parameters()], probe),
    )


@pytest.mark.parametrize(("length", "size"), [(8, 24), (7, 24), (8, 19), (9, 19), (32, 299)])
def test_plane_waves_keep_frequency_amplitude_and_phase(length, size):
    def wave(n, fy, fx):
        u = (torch.arange(n, dtype=torch.float64) + 0.5) / n - 0.5 / length
        if 2 * max(abs(fy), fx) == length:  # at Nyquist, samples show only the cosine part
            return torch.cos(2 * math.pi * fy * u[:, None]) * torch.cos(2 * math.pi * fx * u)
        return torch.cos(2 * math.pi * (fy * u[:, None] + fx * u) + 0.7)

    top = length // 2
    for fy, fx in [(0, 0), (1, 2), (-1, 2), (-3, 0), (top, 1), (-top, 0), (2, top), (top, top)]:
        x = wave(length, fy, fx)
        torch.testing.assert_close(synthesise(spectrum(x, size), 0 * x, size), wave(size, fy, fx))


@pytest.mark.parametrize(("stages", "branches"), [(1, 1), (1, 2), (2, 4), (4, 3), (3, 5)])
@pytest.mark.parametrize("side", [9, 16, 48])
def test_starts_as_bicubic_enlargement(stages, branches, side):
    x = torch.rand(4, 3, side, side) * 4 - 2
    front, enlarged = PACFNO(48, stages, branches), F.interpolate(x, 48, mode="bicubic")
    torch.testing.assert_close(front.eval()(x), enlarged, atol=1e-4, rtol=0)
    torch.testing.assert_close(front.train()(x), F.batch_norm(enlarged, None, None, training=True), atol=1e-3, rtol=0)


def test_a_larger_input_is_reduced_with_antialiasing():
    x = torch.randn(1, 3, 50, 70)
    reduced = F.interpolate(x, 16, mode="bilinear", antialias=True)
    torch.testing.assert_close(PACFNO(16).eval()(x), reduced, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("options", "millions"), [((224, 1, 2), 0.91), ((299, 1, 2), 1.61), ((224, 2, 4), 3.65)])
def test_has_the_parameters_of_the_papers_table_11(options, millions):
    front = PACFNO(*options)
    assert sum(p.numel() for p in front.parameters()) / 1e6 == pytest.approx(millions, abs=0.006)
    assert not any(tensor.is_complex() for tensor in front.state_dict().values())


def test_branches_learn_different_filters():
    torch.manual_seed(0)
    front, x, target = PACFNO(16, 2, 4), torch.randn(8, 3, 8, 8), torch.randn(8, 3, 16, 16)
    F.mse_loss(front(x), target).backward()
    for block in front.blocks:
        similarity = torch.corrcoef(block.spectral.grad.flatten(1)).abs() - torch.eye(4)
        assert similarity.max() < 0.95


def test_runs_under_autocast_and_in_bfloat16():
    front, x = scrambled(12, 2, 2).float().eval(), torch.randn(2, 3, 6, 6)
    expected = front(x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(front(x), expected)
    torch.testing.assert_close(front.bfloat16()(x.bfloat16()).float(), expected, atol=0.5, rtol=0.05)


def test_trains_after_a_first_call_in_inference_mode():
    front, x = PACFNO(21), torch.randn(2, 3, 5, 5)
    with torch.inference_mode():
        front.eval()(x)
    front(x).sum().backward()
    assert front.blocks[0].spectral.grad.abs().sum() > 0


def test_refuses_other_than_colour_batches():
    with pytest.raises(ModelError, match=r"\(B, 3, h, w\)"):
        PACFNO(16)(torch.zeros(3, 8, 8))
