"""An ONNX file in the place of a PyTorch model."""

from pathlib import Path

import torch
from torch import nn

from hotlap.engines.onnx_runtime import OnnxRuntime
from hotlap.engines.session import Setup


class OnnxModel(nn.Module):
    """Engines open `path` instead of exporting. Calling it gives what they must match."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.register_buffer("_device", torch.empty(0), persistent=False)  # which `to` moves
        self._session: OnnxRuntime | None = None

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        self._session = self._session or OnnxRuntime(self.path, Setup(torch.device("cpu")))
        outputs = self._session(*tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_session": None}
