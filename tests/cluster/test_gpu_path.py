"""The training step as a GPU takes it, rehearsed on a CPU. The tests marked `cuda` take it on a real one.

`python -m benchmarks gpu` runs those without tests/conftest.py, so they use only tests/cuda_fixtures.py.
"""

import copy
import sys
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cluster.config import recipes
from cluster.distributed.context import Context
from cluster.training.convolutions import convolve_tiny_maps_in_float32
from cluster.training.learner import Learner
from cluster.training.schedule import plan_stages
from data_shards.batches import Batch
from pacfno.creation import create_model

TINY = {
    "model.backbone": "test_resnet",
    "model.pretrained": False,
    "model.size": 32,
    "resolutions": [8, 16],  # with the size itself, one for each of PAC-FNO's three paths
    "batch_size": 4,
    "precision": "fp32",
    "optimizer.name": "sgd",  # Adam would turn the rounding of a zero gradient into a whole step
    "stage1.lr": 1e-3,
    "stage2.lr": 1e-3,
}
STAGE_1 = {"stage1.epochs": 1, "stage2.epochs": 0}
STAGE_2 = {"stage1.epochs": 0, "stage2.epochs": 1}
RESNET = {"model.backbone": "resnet10t"}
slow = pytest.mark.slow
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@dataclass(frozen=True)
class Rehearsal(Context):
    backend: object = None

    @property
    def compile_backend(self):
        return self.backend

    def autocast(self, precision):
        return nullcontext() if self.device.type == "meta" else super().autocast(precision)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    counters.clear()


def graphs():
    assert not counters["graph_break"] and not counters["unimplemented"]
    return counters["stats"]["unique_graphs"]


def make_learner(recipe, changes, context):
    config = recipes.configure(recipe, TINY | changes)
    torch.manual_seed(0)
    model = create_model(config.model.model_copy(update={"sr": ()}), "abc")
    if config.model.sr:
        spandrel = pytest.importorskip("spandrel.architectures.Compact")
        from pacfno.super_resolution import Spandrel

        model.super_resolve({2: Spandrel(spandrel.Compact(num_feat=4, num_conv=1, upscale=2).state_dict())})
    with torch.no_grad():  # away from the zeros that would hide whole branches
        for parameter in model.parameters():
            parameter.add_(0.01 * torch.randn(parameter.shape))
    return Learner(model, False, config, context, copy.deepcopy(model) if config.distill else None)


def make_batch(learner, step, resolution):
    context, count = learner.context, learner.config.batch_size // learner.context.world_size
    random, views = torch.Generator().manual_seed(step * 10 + context.rank), {}
    for side in learner.task.needs(resolution):
        channels, *sides = learner.model.input_shape(side)
        pixels = torch.randint(256, (count, *sides, channels), generator=random, dtype=torch.uint8)
        views[side] = pixels.movedim(-1, 1).to(context.device)
    return Batch(views, (torch.arange(count) % 3).to(context.device), torch.arange(count))


def take_steps(learner, turns=2):
    """Every stage, at each of its resolutions `turns` times. Gives the losses."""
    losses = []
    for stage in plan_stages(learner.config, learner.model.size, 100):
        learner.begin(stage)
        for step in stage.steps[: turns * len(stage.resolutions)]:
            resolution = stage.resolution(step)
            losses.append(learner.step(step, make_batch(learner, step, resolution), resolution))
    return torch.stack(losses)


def assert_like_eager(recipe, changes, backend="aot_eager", tolerance=1e-3, **place):
    """The losses agree, and so does the way that each tensor has moved."""
    eager, compiled = (make_learner(recipe, changes, Rehearsal(backend=own, **place)) for own in (None, backend))
    assert compiled.compiled and not eager.compiled
    start = copy.deepcopy(eager.model.state_dict())
    torch.testing.assert_close(take_steps(compiled), take_steps(eager), atol=0, rtol=tolerance)
    for key, expected in eager.model.state_dict().items():
        error, moved = ((own - expected).float().norm() for own in (compiled.model.state_dict()[key], start[key]))
        assert error <= 20 * tolerance * moved + 1e-6, key
    return compiled


def case(name, recipe, changes, count, *marks):
    return pytest.param(recipe, changes, count, id=name, marks=marks)


# The graphs are the front's, one for each resolution, and the backbone's, one for each stage; a teacher adds two.
@pytest.mark.parametrize(
    ("recipe", "changes", "count"),
    [
        case("pacfno-wavecnet", "pacfno-wavecnet-resnet18", {"optimizer.ema": 0.9}, 3 + 2),
        case("finetune", "finetune", {"resolutions": []}, 1 + 1 + 2),
        case("robust", "robust", {"resolutions": [8], "model.wavelet": "haar", "distill_features": 1}, 2 + 1 + 2, slow),
        case("wavecnet", "wavecnet-resnet18", {}, 1 + 1),
        case("lone-sample", "wavecnet-resnet18", {"batch_size": 3, "optimizer.accumulate": 2}, 2 * (1 + 1), slow),
        case("demo", "demo", {}, 3 + 2, slow),
        case("frozen-backbone", "finetune", {"stage2.backbone_lr": 0, "augment.mixup": 1}, 3 + 1 + 2, slow),
        case("convnext", "pacfno-cars", {"model.backbone": "test_convnext"}, 3 + 1, slow),
        case("vit", "pacfno-vit-b16", {"model.backbone": "test_vit"}, 3 + 1, slow),
        case("low-band", "demo", STAGE_2 | {"model.band": "low", "model.random_start": True}, 3 + 1, slow),
        case("high-band", "demo", STAGE_2 | {"model.band": "high", "model.size": 33}, 3 + 1, slow),
        *(
            case(name, "demo", STAGE_2 | {"model.front": name}, 3 + 1, slow)
            for name in ("resize", "fno", "uno", "afno")
        ),
        case("sr", "demo", STAGE_2 | {"model.front": "sr", "model.sr": ["x2"]}, 3 + 1, slow),
        case("average", "wavecnet-resnet18", {"model.mode": "average"}, 1 + 1, slow),
        case("concat", "wavecnet-resnet18", RESNET | {"model.mode": "concat"}, 1 + 1, slow),
        case("blur", "wavecnet-resnet18", {"model.mode": "blur", "model.wavelet": None}, 1 + 1, slow),
        case("long-filter", "wavecnet-resnet18", {"model.wavelet": "ch5.5"}, 1 + 1, slow),
        *(
            case(f"3d-{mode}", "wavecnet-resnet16-3d", {"model.backbone": "resnet16_3d", "model.mode": mode}, 2, slow)
            for mode in ("low", "average", "concat")
        ),
    ],
)
def test_compiled_steps_equal_eager_ones(recipe, changes, count):
    learner = assert_like_eager(recipe, changes)
    assert graphs() == count
    views = [torch.zeros(size, *learner.model.input_shape(32), dtype=torch.uint8) for size in (4, 5)]
    if learner.config.optimizer.accumulate == 1:
        learner.measure_front_statistics(view / 255 for view in views)
        learner.measure_backbone_statistics(views)
    for model in (learner.model, learner.result, copy.deepcopy(learner.model)):
        model.eval()(views[1].float())
    assert graphs() == count


def on_a_rank(changes, context):
    assert_like_eager("pacfno-wavecnet-resnet18", changes, rank=context.rank, world_size=context.world_size)
    return graphs()


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        (STAGE_1 | {"batch_size": 8}, 1 + 1),
        # Large enough for torch to split the graphs at DDP's buckets.
        pytest.param(
            RESNET
            | {"model.size": 128, "resolutions": [16], "batch_size": 10, "optimizer.accumulate": 2, "distill": 1},
            2 * (2 + 2 + 2),
            marks=slow,
        ),
    ],
)
def test_compiled_steps_equal_eager_ones_on_two_ranks(changes, count):
    from tests.processes import on_ranks

    assert on_ranks(2, on_a_rank, changes) == [count, count]


@slow
def test_inductor_compiles_a_step():
    assert_like_eager("pacfno-wavecnet-resnet18", STAGE_2, "inductor")
    assert graphs() == 3 + 1


def test_no_number_of_resolutions_or_of_trainings_reaches_the_recompile_limit():
    changes = STAGE_2 | {"model.front": "resize", "resolutions": list(range(8, 18))}
    take_steps(make_learner("demo", changes, Rehearsal(backend="eager")))
    assert graphs() == 11 + 1
    # The same model with a hook for distillation, which the backbone's first graph would not call.
    assert_like_eager("demo", changes | {"distill": 1, "resolutions": [20]}, "eager")
    assert graphs() > 11 + 1 + 2


def test_a_compiled_front_has_no_complex_numbers_and_stays_in_float32_under_autocast():
    types = []

    def record(graph, inputs):
        values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
        types.append({value.dtype for value in values if isinstance(value, torch.Tensor)})
        return make_boxed_func(graph.forward)

    context = Rehearsal(backend=aot_autograd(fw_compiler=record, bw_compiler=record))
    learner = make_learner("demo", STAGE_2 | {"precision": "bf16"}, context)
    learner.begin(plan_stages(learner.config, 32, 1)[0])
    learner.step(0, make_batch(learner, 0, 16), 16)
    front, backbone, backbone_backward, front_backward = types
    assert {kind for kind in front | front_backward if kind.is_floating_point or kind.is_complex} == {torch.float32}
    assert torch.bfloat16 in backbone & backbone_backward


def test_what_is_compiled():
    detector = RESNET | {"model.detector": "retinanet", "model.front": "resize"}
    assert not make_learner("demo", {}, Context()).compiled
    for changes, compiled in (({}, True), ({"compile": False}, False), (detector, False)):
        assert make_learner("demo", changes, Rehearsal(backend="eager")).compiled == compiled


class OneDevice(TorchDispatchMode):
    """CUDA refuses a CPU tensor among an operator's inputs, and the meta device does not always."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.ndim}) <= 1, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("finetune", {"optimizer.ema": 0.9, "optimizer.clip": 1, "model.band": "low"}),
        ("robust", {"degrade.probability": 1, "batch_size": 32, "distill_features": 1}),
        ("pacfno-cars", {"model.wavelet": "ch5.5", "model.branches": 2, "optimizer.accumulate": 2}),
        *(("demo", {"model.front": name, "resolutions": [16]} | STAGE_2) for name in ("fno", "uno", "afno")),
        ("wavecnet-resnet18", {"model.mode": "blur", "model.wavelet": None}),
        ("wavecnet-resnet16-3d", {"model.backbone": "resnet16_3d", "model.mode": "concat"}),
    ],
)
def test_a_step_reads_nothing_back_from_the_device_and_uses_no_cpu_tensor(recipe, changes, monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
    adamw = {"optimizer.name": "adamw"}  # fused SGD has no meta kernel
    learner = make_learner(recipe, changes | adamw, Rehearsal(device=torch.device("meta")))
    with OneDevice():
        assert take_steps(learner, turns=1).is_meta


def test_the_meta_device_would_catch_a_stray_tensor():
    with pytest.raises(AssertionError), OneDevice():
        nn.functional.conv2d(torch.zeros(1, 1, 2, 2, device="meta"), torch.zeros(1, 1, 1, 1))


def test_a_step_draws_what_torchs_own_seeding_would():
    learner, draws = make_learner("demo", STAGE_1, Context()), []
    learner.model.register_forward_pre_hook(lambda *_: draws.append(torch.rand(3)))
    take_steps(learner)
    for step, drawn in enumerate(draws):
        torch.manual_seed(hash((0, step, 0)))
        assert torch.equal(drawn, torch.rand(3))
    assert len(draws) == 2


def assert_follows_float32(precision, context):
    changes = {"model.wavelet": "ch2.2", "batch_size": 16, "stage1.lr": 0.02, "stage1.warmup": 0, "resolutions": [16]}
    expected = take_steps(make_learner("demo", changes, Context()), turns=4)
    learner = make_learner("demo", changes | {"precision": precision}, context)
    start = learner.model.backbone.fc.weight.detach().clone()
    torch.testing.assert_close(take_steps(learner, turns=4).cpu(), expected, atol=0, rtol=0.05)
    assert learner.scaler.is_enabled() == (precision == "fp16")
    assert learner.is_finite() and not torch.equal(learner.model.backbone.fc.weight, start)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=slow)])
def test_steps_in_half_precision_follow_those_in_float32(precision, backend):
    assert_follows_float32(precision, Rehearsal(backend=backend))


@pytest.mark.parametrize(("kind", "shape", "stride"), [(nn.Conv3d, (2, 2, 2), 1), (nn.Conv2d, (1, 1), 2)])
def test_a_cpus_bfloat16_gradient_is_right_on_a_map_smaller_than_the_kernel(kind, shape, stride):
    torch.manual_seed(0)
    conv, x = kind(64, 64, 3, stride, 1), torch.randn(4, 64, *shape)
    expected = torch.autograd.grad(conv(x).sum(), conv.weight)
    convolve_tiny_maps_in_float32(conv)
    with torch.autocast("cpu", torch.bfloat16):
        output = conv(x)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), conv.weight), expected)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize(("precision", "backend"), [("bf16", "inductor"), ("fp16", None)])
def test_steps_on_a_gpu_follow_those_on_a_cpu(precision, backend):
    assert_follows_float32(precision, Rehearsal(device=torch.device("cuda"), backend=backend))
    assert graphs() == (2 + 2 if backend else 0)


@pytest.mark.cuda
@needs_cuda
def test_a_step_does_not_wait_for_the_gpu():
    learner = make_learner("finetune", {"model.wavelet": "haar"}, Rehearsal(device=torch.device("cuda")))
    take_steps(learner, turns=1)  # which copies the constants
    batch = make_batch(learner, 0, 16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = learner.step(3, batch, 16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
