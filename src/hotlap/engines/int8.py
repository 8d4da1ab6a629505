"""One way of quantizing an ONNX file, carried out by ONNX Runtime's quantizer."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from hotlap.engines import onnx_files
from hotlap.engines.onnx_layers import PRODUCTS
from hotlap.engines.onnx_runtime import import_runtime
from hotlap.engines.shapes import Tensors

# Percentiles need every activation in memory at once, so they get a part of the samples.
_PERCENTILE_SHARE = 4


class Scheme(Struct, frozen=True, kw_only=True):
    dynamic: bool = False
    symmetric: bool = False
    # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights can overflow.
    seven_bit_weights: bool = False
    calibration: Literal["min-max", "percentile"] = "min-max"
    # Leave additions, norms, softmax and the like in float.
    products_only: bool = False
    float_nodes: tuple[str, ...] = ()

    def described(self) -> str:
        parts = [
            "dynamic" if self.dynamic else f"{self.calibration} calibration",
            f"{7 if self.seven_bit_weights else 8}-bit weights",
            "symmetric" if self.symmetric else "",
            "products only" if self.products_only and not self.dynamic else "",
        ]
        return ", ".join(filter(None, parts))


class Quantizer:
    def __init__(self, source: Path, calibration: Sequence[Tensors], folder: Path) -> None:
        self._source, self._folder = source, folder
        names = [given.name for given in onnx_files.inputs_of(source)]
        self._feeds = [
            {name: tensor.numpy(force=True) for name, tensor in zip(names, tensors, strict=True)}
            for tensors in calibration
        ]

    def write(
        self, scheme: Scheme, path: Path, ranges: Mapping[str, tuple[float, float]] | None = None
    ) -> None:
        """`ranges` gives, by a tensor's name, the range to use instead of the calibrated one."""
        import_runtime()
        import onnx
        from onnxruntime import quantization

        model = onnx.load(self._source)
        # The exporter's notes on shapes go stale when the quantizer transposes a weight.
        del model.graph.value_info[:]
        common = {
            "per_channel": True,
            "reduce_range": scheme.seven_bit_weights,
            "weight_type": quantization.QuantType.QInt8,
            "nodes_to_exclude": list(scheme.float_nodes),
            "use_external_data_format": onnx_files.is_large(self._source),
        }
        with _quietly():
            if scheme.dynamic:  # integer convolutions without known ranges are slower than float
                common["nodes_to_exclude"] = _as_renamed(scheme.float_nodes)
                # The types of fused operators' results can't be inferred.
                common["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                quantization.quantize_dynamic(model, path, ["MatMul", "Gemm", "LSTM"], **common)
            else:
                options = self._static_options(scheme, ranges or {})
                quantization.quantize_static(model, path, **common, **options)

    def _static_options(
        self, scheme: Scheme, ranges: Mapping[str, tuple[float, float]]
    ) -> dict[str, Any]:
        from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static

        percentile = scheme.calibration == "percentile"
        extra: dict[str, Any] = {
            "TensorQuantOverrides": {
                name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
                for name, (low, high) in ranges.items()
            }
        }
        options: dict[str, Any] = {
            "calibration_data_reader": _Reader(self._part() if percentile else self._feeds),
            "calibrate_method": CalibrationMethod["Percentile" if percentile else "MinMax"],
            # With signed activations most convolutions stay in float on x86.
            "activation_type": QuantType.QInt8 if scheme.symmetric else QuantType.QUInt8,
            "extra_options": extra,
        }
        if scheme.symmetric:  # TensorRT wants inputs and weights quantized, and nothing else
            options["op_types_to_quantize"] = extra["OpTypesToExcludeOutputQuantization"] = PRODUCTS
            extra |= {"ActivationSymmetric": True, "QuantizeBias": False}
        elif scheme.products_only:  # a convolution is integer only if its output is too
            options["op_types_to_quantize"] = [*PRODUCTS, "Relu"]
            extra["OpTypesToExcludeOutputQuantization"] = ["MatMul", "Gemm"]
        if "calibration_cache_path" in inspect.signature(quantize_static).parameters:
            name = f"{scheme.calibration}-{scheme.products_only}.json"
            options["calibration_cache_path"] = self._folder / name
        return options

    def _part(self) -> list[dict[str, Any]]:
        """The histograms stack their batches, which must have the same shapes."""
        shapes = [array.shape for array in self._feeds[0].values()]
        alike = [feed for feed in self._feeds if [a.shape for a in feed.values()] == shapes]
        return alike[: max(1, len(self._feeds) // _PERCENTILE_SHARE)]


class _Reader:
    def __init__(self, feeds: Sequence[dict[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def _as_renamed(nodes: Sequence[str]) -> list[str]:
    """Dynamic quantization turns each Gemm into a MatMul before it looks at the names."""
    return [*nodes, *(f"{name}_MatMul" for name in nodes)]


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
            yield
    finally:
        logging.disable(before)
