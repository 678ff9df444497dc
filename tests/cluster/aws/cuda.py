"""CUDA, NCCL and Inductor's GPU code, for a machine that has none: tensors sent to `cuda` stay on the CPU.

The stand-in image loads this file into every Python process. Devices keep the type `cuda`, so callers take their GPU
paths. What was used is noted in ~/cuda.log.
"""

import contextlib
import functools
import importlib.machinery
import os
import sys
import types
from pathlib import Path

NAME = "Stand-in GPU"
FACTORIES = "arange as_tensor empty eye full linspace ones rand randint randn randperm tensor zeros".split()  # noqa: SIM905
FACTORIES += [f"{name}_like" for name in ("empty", "full", "ones", "rand", "randn", "zeros")]


def note(event):
    with (Path.home() / "cuda.log").open("a") as log:
        log.write(f"{os.getpid()} {event}\n")


note_once = functools.cache(note)


def device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(os.environ["STAND_IN_GPUS"]) if visible is None else len([one for one in visible.split(",") if one])


def wrap(owner, name):
    """Replaces `owner.name` by the decorated function, which gets the original first."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return replace


def keep_tensors_on_the_cpu(torch):
    def on_cpu(value):
        return "cpu" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value

    def redirected(original, *args, **kwargs):
        kwargs.pop("pin_memory", None)
        return original(*map(on_cpu, args), **{key: on_cpu(value) for key, value in kwargs.items()})

    for name in FACTORIES:
        wrap(torch, name)(redirected)
    wrap(torch.Tensor, "to")(redirected)
    torch.Tensor.pin_memory = lambda tensor: note_once("pinned") or tensor
    torch.Tensor.record_stream = lambda tensor, stream: None

    @wrap(torch.autocast, "__init__")
    def autocast(original, self, device_type, *args, **kwargs):
        original(self, on_cpu(device_type), *args, **kwargs)
        if device_type == "cuda" and not torch.cpu._is_avx512_bf16_supported():
            self._enabled = False  # emulated, it would take many minutes


def answer_as_a_gpu(torch):
    class Event(torch.cpu.Event):
        def __init__(self, *args, **kwargs):
            pass

    class Stream(torch.cpu.Stream):
        def __init__(self, device=None, **kwargs):
            self.device = torch.device("cuda", current[0])

        def record_event(self, event=None):
            return event or Event()

    def set_device(device):
        current[0] = device if isinstance(device, int) else torch.device(device).index or 0
        assert current[0] < device_count(), "invalid device ordinal"

    current, memory = [0], 24 * 2**30
    answers = {
        "is_available": lambda: device_count() > 0,
        "device_count": device_count,
        "current_device": lambda: current[0],
        "set_device": set_device,
        "get_device_name": lambda device=None: note_once("named") or NAME,
        "get_device_properties": lambda device=None: types.SimpleNamespace(name=NAME, total_memory=memory),
        "is_bf16_supported": lambda including_emulation=True: True,
        "current_stream": Stream,
        "Stream": Stream,
        "Event": Event,
        **dict.fromkeys(("stream", "device"), lambda which: contextlib.nullcontext()),
        **dict.fromkeys(("synchronize", "empty_cache", "manual_seed"), lambda *args: None),
    }

    class Cuda(types.ModuleType):
        def __getattribute__(self, name):
            """torch's own code is told the truth, or it would call the driver."""
            if name in answers and sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] != "torch":
                return answers[name]
            return super().__getattribute__(name)

    torch.cuda.__class__ = Cuda


def serve_nccl_with_gloo(torch):
    @wrap(torch.distributed, "init_process_group")
    def init_process_group(original, backend=None, *args, device_id=None, **kwargs):
        original("gloo", *args, **kwargs)
        note(f"joined {backend} as rank {torch.distributed.get_rank()} of {torch.distributed.get_world_size()}")

    @wrap(torch.nn.parallel.DistributedDataParallel, "__init__")
    def distributed_data_parallel(original, self, module, device_ids=None, **kwargs):
        original(self, module, **kwargs)


def serve_inductor_with_aot_eager(torch):
    @wrap(torch._TorchCompileInductorWrapper, "__call__")
    def compile_graph(original, self, graph, inputs, **kwargs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        convolutions = sum("conv2d" in str(node.target) for node in graph.graph.nodes)

        def run(*args):
            note_once(f"ran graph {id(compiled)} with {convolutions} convolutions")
            return compiled(*args)

        return run


class AfterTorchIsImported:
    """Importing torch here would slow each of Ray's many processes."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)

        @wrap(spec.loader, "exec_module")
        def exec_module(original, torch):
            original(torch)
            for step in (keep_tensors_on_the_cpu, answer_as_a_gpu, serve_nccl_with_gloo, serve_inductor_with_aot_eager):
                step(torch)

        return spec


if int(os.environ.get("STAND_IN_GPUS", 0)):
    sys.meta_path.insert(0, AfterTorchIsImported())
