"""torch.compile for the training step alone.

Validation, norm statistics, the moving average and the saved model see the plain modules, so they add no graphs.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch._dynamo.config
import torch._functorch.config
from torch import nn

DYNAMO_SETTINGS = {
    # The configuration bounds the graphs: one for each resolution, stage and size of an accumulation pass.
    # torch's limits count over the whole process, and past them it runs eagerly.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    # Or a model with a distillation hook would be given the graph of an earlier one that had none.
    "skip_nnmodule_hook_guards": False,
}
# Our backward pass runs outside autocast. Unless told, torch compiles the fronts' float32 one in half precision.
AUTOGRAD_SETTINGS = {"backward_pass_autocast": "off"}


class CompiledMethods:
    """Compiled versions of modules' methods, which take their place only inside `active`."""

    def __init__(self, methods: Sequence[tuple[nn.Module, str]], backend: str) -> None:
        self.methods = [
            (module, name, torch.compile(getattr(module, name), backend=backend, dynamic=False))
            for module, name in methods
        ]

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(DYNAMO_SETTINGS))
            stack.enter_context(torch._functorch.config.patch(AUTOGRAD_SETTINGS))
            for module, name, compiled in self.methods:
                setattr(module, name, compiled)
                stack.callback(delattr, module, name)
            yield
