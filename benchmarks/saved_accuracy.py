"""The accuracy of saved ResNet-20 files on CIFAR-10's test set, in the plain engines.

python benchmarks/saved_accuracy.py CIFAR10_BINARY FILE...
"""

import os
import sys
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import onnxruntime
import openvino

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def engines(file: str) -> dict:
    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    found = {"OpenVINO": lambda images: compiled(images)[0]}
    if file.endswith(".onnx"):
        session = onnxruntime.InferenceSession(file)
        found["ONNX Runtime"] = lambda images: session.run(None, {"input0": images})[0]
    return found


def main() -> None:
    rows = np.fromfile(Path(sys.argv[1], "test_batch.bin"), np.uint8).reshape(-1, 3073)
    mean, deviation = (np.float32(each).reshape(3, 1, 1) for each in (MEAN, DEVIATION))
    images = (rows[:, 1:].reshape(-1, 3, 32, 32) / np.float32(255) - mean) / deviation
    for file in sys.argv[2:]:
        for name, run in engines(file).items():
            guesses = np.concatenate([run(batch).argmax(1) for batch in np.split(images, 40)])
            print(f"{file} in {name}: {(guesses == rows[:, 0]).mean():.2%}", flush=True)


if __name__ == "__main__":
    main()
