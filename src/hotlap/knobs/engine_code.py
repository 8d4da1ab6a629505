"""The lines that run a saved model in each engine, without hotlap."""

from hotlap.engines.onnx_runtime import PROVIDERS, operator_threads
from hotlap.engines.runtimes import FILE_NAMES, RUNTIMES
from hotlap.knobs.base import Code
from hotlap.knobs.situation import Situation


def lines(engine: str, situation: Situation) -> Code:
    threads = situation.given_threads or min(situation.threads, situation.cores)
    file = FILE_NAMES[RUNTIMES[engine].kind]
    model: tuple[str, ...]
    if engine == "onnxruntime":
        model = (
            "options = onnxruntime.SessionOptions()",
            f"options.intra_op_num_threads = {operator_threads(threads, situation.streams)}",
            f'session = onnxruntime.InferenceSession("{file}", options, '
            f'["{PROVIDERS[situation.device]}"])',
            "name = session.get_inputs()[0].name",
            "model = lambda x: torch.from_numpy(session.run(None, {name: x.numpy(force=True)})[0])",
        )
    elif engine == "openvino":
        call = "compiled.create_infer_request().infer" if situation.streams > 1 else "compiled"
        model = (
            f'settings = {{"INFERENCE_PRECISION_HINT": "{situation.amp or "f32"}", '
            f'"INFERENCE_NUM_THREADS": {threads}, "ENABLE_HYPER_THREADING": True, '
            f'"NUM_STREAMS": {situation.streams}}}',
            f'network = openvino.Core().read_model("{file}")',
            "# It was timed with fixed sizes, which is faster: network.reshape(list(inputs.shape))",
            'compiled = openvino.Core().compile_model(network, "CPU", settings)',
            f"model = lambda x: torch.from_numpy({call}(x.numpy(force=True))[0])",
        )
    else:
        model = (
            "runtime = tensorrt.Runtime(tensorrt.Logger())",
            f'engine = runtime.deserialize_cuda_engine(open("{file}", "rb").read())',
            "context = engine.create_execution_context()",
            "",
            "def model(x):",
            "    x = x.contiguous()",
            "    context.set_input_shape(engine.get_tensor_name(0), x.shape)",
            "    y = x.new_empty(tuple(context.get_tensor_shape(engine.get_tensor_name(1))))",
            "    context.execute_v2([x.data_ptr(), y.data_ptr()])",
            "    return y",
        )
    if situation.piece_size is None:
        return Code(imports=(engine,), model=model)
    in_pieces = (
        f"run_piece, pool = model, concurrent.futures.ThreadPoolExecutor({situation.streams})",
        f"model = lambda x: torch.cat(list(pool.map(run_piece, x.split({situation.piece_size}))))",
    )
    return Code(imports=(engine, "concurrent.futures"), model=model + in_pieces)
