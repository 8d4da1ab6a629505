"""A stand-in for CUDA graphs on the CPU, with their traps.

Capturing changes no tensor and draws no random number. A replay runs no Python of the job's: only
the recorded operators, on the same memory, with the numbers that they had.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from hotlap.graphs import python_state
from hotlap.knobs.execution.cuda_graph import CudaGraph
from hotlap.machine import cuda_graphs

AS_IF_CAPTURING = cuda_graphs.as_if_capturing


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self, work, device, after=None):
        super().__init__()
        self.operators, self.before, self.made = [], {}, set()
        try:
            with torch.random.fork_rng([]), AS_IF_CAPTURING(), self:
                self.result = work()
        finally:
            for storage, content in self.before.values():
                storage.copy_(content)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("called a synchronizing CUDA operation")
        for tensor in tensors((args, kwargs)):
            if address(tensor) not in self.made:
                storage = tensor.untyped_storage()
                self.before.setdefault(address(tensor), (storage, storage.clone()))
        result = func(*args, **kwargs)
        new = [tensor for tensor in tensors(result) if address(tensor) not in self.before]
        self.made.update(map(address, new))
        if func.namespace != "profiler":
            fixed = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, result))
            self.operators.append((func, *fixed))
        return result

    def replay(self):
        with torch.no_grad(), _disable_current_modes(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.operators:
                for fixed, found in zip(
                    tensors(result), tensors(func(*args, **kwargs)), strict=True
                ):
                    if address(fixed) != address(found):
                        fixed.copy_(found)


def install(patch):
    """`patch` is setattr, or pytest's form of it."""
    patch(cuda_graphs, "Graph", Graph)
    patch(cuda_graphs, "on_capture_stream", lambda device: nullcontext())
    patch(cuda_graphs, "generator", lambda device: torch.default_generator)
    patch(python_state, "_is_read_by_host", lambda tensor: False)
    patch(CudaGraph, "unavailable", classmethod(lambda *_: None))
    patch(CudaGraph, "is_for_cuda", False)
