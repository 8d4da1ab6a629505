"""The lines that run a saved model in each engine, without hotlap."""

from hotlap.engines.onnx_runtime import PROVIDERS, operator_threads
from hotlap.engines.runtimes import FILE_NAMES, RUNTIMES
from hotlap.knobs.base import Code
from hotlap.knobs.situation import Situation

_THROUGH_NUMPY: tuple[str, ...] = (
    "model = lambda x: torch.from_numpy(session.run(None, {name: x.numpy(force=True)})[0])",
)
_ON_CUDA = (
    "",
    "def model(x):",
    "    binding = session.io_binding()",
    "    binding.bind_ortvalue_input(name, onnxruntime.OrtValue.from_dlpack(x.contiguous()))",
    "    binding.bind_output(session.get_outputs()[0].name, x.device.type)",
    "    torch.cuda.synchronize()",
    "    session.run_with_iobinding(binding)",
    "    binding.synchronize_outputs()",
    "    return torch.from_dlpack(binding.get_outputs()[0])",
)


def lines(engine: str, situation: Situation) -> Code:
    threads = situation.given_threads or min(situation.threads, situation.cores)
    file = FILE_NAMES[RUNTIMES[engine].kind]
    if engine == "onnxruntime":
        return _onnx_runtime(file, threads, situation)
    if engine == "openvino":
        return _openvino(file, threads, situation)
    return _tensorrt(file)


def _onnx_runtime(file: str, threads: int, situation: Situation) -> Code:
    provider, call = f'"{PROVIDERS[situation.device]}"', _THROUGH_NUMPY
    if situation.device == "cuda":
        provider, call = f'({provider}, {{"use_tf32": {int(situation.engine_tf32)}}})', _ON_CUDA
    whole = (
        "options = onnxruntime.SessionOptions()",
        f"options.intra_op_num_threads = {operator_threads(threads, situation.streams)}",
        f'session = onnxruntime.InferenceSession("{file}", options, [{provider}])',
        "name = session.get_inputs()[0].name",
        *call,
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
        "strategy = tensorrt.ExecutionContextAllocationStrategy.USER_MANAGED",
        "context = engine.create_execution_context(strategy)",
        "names = [engine.get_tensor_name(index) for index in range(2)]",
        "kinds = [engine.get_tensor_dtype(name).name.lower() for name in names]",
        'dtypes = [getattr(torch, kind.replace("bf16", "bfloat16")) for kind in kinds]',
        "",
        "def model(x):",
        "    x = x.to(dtypes[0], memory_format=torch.contiguous_format, copy=True)",
        "    if not context.set_input_shape(names[0], tuple(x.shape)):",
        '        raise ValueError(f"the engine was not built for {x.shape}")',
        "    y = x.new_empty(tuple(context.get_tensor_shape(names[1])), dtype=dtypes[1])",
        "    size = context.update_device_memory_size_for_shapes() or engine.device_memory_size_v2",
        "    scratch = x.new_empty(size, dtype=torch.uint8)",
        "    context.set_device_memory(scratch.data_ptr(), size)",
        "    torch.cuda.synchronize()",
        "    if not context.execute_v2([x.data_ptr(), y.data_ptr()]):",
        '        raise RuntimeError("TensorRT could not run the engine")',
        "    return y",
    )
    return Code(imports=("tensorrt",), model=model)
