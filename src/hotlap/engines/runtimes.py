"""The engines by name, and the file that each kind of model is saved as."""

from hotlap.engines.onnx_runtime import OnnxRuntime
from hotlap.engines.openvino_runtime import OpenVino
from hotlap.engines.session import Session
from hotlap.engines.tensorrt_runtime import TensorRt

RUNTIMES: dict[str, type[Session]] = {
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "tensorrt": TensorRt,
}
BY_KIND: dict[str, type[Session]] = {runtime.kind: runtime for runtime in RUNTIMES.values()}
FILE_NAMES: dict[str, str] = {
    "onnx": "model.onnx",
    "pt2": "model.pt2",
    "torchscript": "model.torchscript.pt",
    "openvino": "model.xml",
    "tensorrt": "model.engine",
}
