"""Each engine, opened on a network's files: in float32, on all cores, from NumPy to NumPy."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

import numbaconv as nc

Engine = Callable[[np.ndarray], np.ndarray]
THREADS = os.cpu_count()


def numbaconv(folder: Path) -> Engine:
    return nc.load_onnx(folder / "model.onnx")


def onnx_runtime(folder: Path) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def openvino(folder: Path) -> Engine:
    """It is fastest when it compiles for one shape, so it does that for each."""
    import openvino

    core, requests = openvino.Core(), {}
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    settings["INFERENCE_NUM_THREADS"] = str(THREADS)

    def run(x: np.ndarray) -> np.ndarray:
        if x.shape not in requests:
            model = core.read_model(folder / "model.onnx")
            model.reshape([*x.shape])
            requests[x.shape] = core.compile_model(model, "CPU", settings).create_infer_request()
        return requests[x.shape].infer([x], share_inputs=True)[0]

    return run


def ncnn(folder: Path) -> Engine:
    """It has no batches, so images go one at a time."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = THREADS, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    net.load_param(str(folder / "model.ncnn.param"))
    net.load_model(str(folder / "model.ncnn.bin"))

    def classify(image: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            return np.array(extractor.extract("out0")[1]).ravel()

    return lambda x: np.stack([classify(image) for image in x])


PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino, "ncnn": ncnn}
ENGINES = {"numbaconv": numbaconv, **PEERS}
