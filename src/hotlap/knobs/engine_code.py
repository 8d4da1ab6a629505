"""The lines that run a saved model in each engine, without hotlap."""

from hotlap.engines.onnx_runtime import PROVIDERS, operator_threads
from hotlap.engines.runtimes import FILE_NAMES, RUNTIMES
from hotlap.knobs.base import Code
from hotlap.knobs.situation import Situation


def lines(engine: str, situation: Situation) -> Code:
    threads = situation.given_threads or min(situation.threads, situation.cores)
    file = FILE_NAMES[RUNTIMES[engine].kind]
    if engine == "onnxruntime":
        return _onnx_runtime(file, threads, situation)
    if engine == "openvino":
        return _openvino(file, threads, situation)
    return _tensorrt(file)


def _onnx_runtime(file: str, threads: int, situation: Situation) -> Code:
    whole = (
        "options = onnxruntime.SessionOptions()",
        f"options.intra_op_num_threads = {operator_threads(threads, situation.streams)}",
        f'session = onnxruntime.InferenceSession("{file}", options, '
        f'["{PROVIDERS[situation.device]}"])',
        "name = session.get_inputs()[0].name",
        "model = lambda x: torch.from_numpy(session.run(None, {name: x.numpy(force=True)})[0])",
    )
    if situation.piece_size is None:
        return Code(imports=("onnxruntime",), model=whole)
    in_pieces = (
        f"run_piece, pool = model, concurrent.futures.ThreadPoolExecutor({situation.streams})",
        f"model = lambda x: torch.cat(list(pool.map(run_piece, x.split({situation.piece_size}))))",
    )
    return Code(imports=("onnxruntime", "concurrent.futures"), model=whole + in_pieces)


def _openvino(file: str, threads: int, situation: Situation) -> Code:
    given = "inputs" if situation.piece_size is None else f"inputs[:{situation.piece_size}]"
    compiled = (
        f'settings = {{"INFERENCE_PRECISION_HINT": "{situation.amp or "f32"}", '
        f'"INFERENCE_NUM_THREADS": {threads}, "ENABLE_HYPER_THREADING": True, '
        f'"NUM_STREAMS": {situation.streams}}}',
        f'network = openvino.Core().read_model("{file}")',
        f"# It was timed with fixed sizes, which is faster: network.reshape(list({given}.shape))",
        'compiled = openvino.Core().compile_model(network, "CPU", settings)',
    )
    if situation.piece_size is None:
        whole = "model = lambda x: torch.from_numpy(compiled(x.numpy(force=True))[0])"
        return Code(imports=("openvino",), model=(*compiled, whole))
    # No thread pool: first calls of OpenVINO from two Python threads can race (pybind11 #5970).
    in_pieces = (
        "requests = collections.defaultdict(compiled.create_infer_request)",
        "",
        "def model(x):",
        "    started = []",
        f"    for number, piece in enumerate(x.split({situation.piece_size})):",
        "        requests[number].start_async(piece.numpy(force=True))",
        "        started.append(requests[number])",
        "    for request in started:",
        "        request.wait()",
        "    outputs = [request.get_output_tensor(0).data for request in started]",
        "    return torch.from_numpy(numpy.concatenate(outputs))",
    )
    return Code(imports=("openvino", "collections", "numpy"), model=compiled + in_pieces)


def _tensorrt(file: str) -> Code:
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
    return Code(imports=("tensorrt",), model=model)
