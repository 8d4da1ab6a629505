"""What people do without hotlap: the usual script, an expert's edits, and a peer's pick.

python rivals.py train|infer NAME, or export. BENCH_CASE says what to run.
"""

import ctypes
import itertools
import signal
import sys
from pathlib import Path

import torch
from cases import Case
from torch import nn
from torch.nn import functional as F
from turns import serve, wait_for_turn

TRAINING_BY_HAND = ("layout", "compiled", "centre taps")
ENGINES = ("ONNX Runtime", "OpenVINO")


def forever(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def serve_training(model, optimizer, loader):
    batches = forever(loader)

    def step():
        images, labels = next(batches)
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    serve(step)


def serve_inference(predict, case, scoring_size=None):
    wait_for_turn()  # side by side, the engines' spinning threads would crawl
    with torch.inference_mode():
        held_out = case.held_out_batches(scoring_size or case.batch_size)
        right = torch.cat([torch.as_tensor(predict(x)).argmax(1) == y for x, y in held_out])
        batches = forever(case.training_batches())
        serve(lambda: predict(next(batches)[0]), accuracy=float(right.float().mean()))


def keep_centre_taps(model, side):
    """A padded 3×3 convolution on a 1×1 map becomes the 1×1 convolution that it amounts to."""

    def shrink(conv, inputs):
        if inputs[0].shape[2:] == (1, 1) and conv.kernel_size == (3, 3):
            conv.weight = nn.Parameter(conv.weight[:, :, 1:2, 1:2].clone())
            conv.kernel_size, conv.padding = (1, 1), (0, 0)

    convolutions = [each for each in model.modules() if isinstance(each, nn.Conv2d)]
    hooks = [conv.register_forward_pre_hook(shrink) for conv in convolutions]
    model(torch.zeros(2, 3, side, side))
    for hook in hooks:
        hook.remove()


def train(case, name):
    model, loader = case.model(), case.usual_loader()
    if name == "usual":
        return serve_training(model, torch.optim.Adam(model.parameters()), loader)
    ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
    if name == "centre taps":
        keep_centre_taps(model, case.side)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    run = torch.compile(model) if name == "compiled" else model
    return serve_training(
        lambda x: run(x.contiguous(memory_format=torch.channels_last)), optimizer, loader
    )


def autotune(case, budget):
    """It can overrun its budget by minutes, and on Ctrl-C it returns the best so far."""
    import pytorch_autotune

    batches = forever(case.usual_loader())
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(int(budget))
    options = {"optimizer": "adam", "budget": int(budget), "device": "cpu", "cache": False}
    found = pytorch_autotune.autotune(case.model(), tuple(next(batches)), **options)
    signal.alarm(0)
    serve(lambda: found.step(*next(batches)), pick=found.config.label)


def export(case):
    """With fixed sizes, which is the fastest."""
    import onnx
    from onnxruntime import quantization

    batches, path = case.training_batches(), Path(case.folder, "by-hand.onnx")
    model = case.model().eval()
    torch.onnx.export(model, batches[0][:1], input_names=["x"], verbose=False).save(path)
    feeds = ({"x": x.numpy()} for x, _ in batches[: max(1, len(batches) // 4)])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    graph = onnx.load(path)
    del graph.graph.value_info[:]
    quantization.quantize_static(
        graph,
        path.with_stem("by-hand-int8"),
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def infer(case, name):
    path = f"{case.folder}/by-hand{'-int8' if name.endswith('int8') else ''}.onnx"
    if name == "eager":
        return serve_inference(case.model().eval(), case, scoring_size=64)
    if name.startswith("ONNX Runtime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options)
        return serve_inference(lambda x: session.run(None, {"x": x.numpy()})[0], case)
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
    }
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return serve_inference(lambda x: compiled(x.numpy())[0], case)


if __name__ == "__main__":
    job, *words = sys.argv[1:]
    {"train": train, "autotune": autotune, "export": export, "infer": infer}[job](
        Case.given(), *words
    )
