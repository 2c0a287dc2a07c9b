"""TensorBoard's three readers. Each gives the steps and values of each scalar at the top of a run's folder."""

import subprocess
import tempfile
import time
from pathlib import Path


def accumulator(folder):
    """`EventAccumulator`, which scripts use. Each call of the result reads on, as a running TensorBoard does."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(folder, {"scalars": 0})

    def read():
        events.Reload()
        found = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
        return {tag: points for tag, points in found.items() if points}

    return read


def plugin_accumulator(folder):
    """The reader of `tensorboard --load_fast=false`, in the same way."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(folder, tensor_size_guidance={"scalars": 0})

    def read():
        events.Reload()
        found = {
            tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
            for tag in events.Tags()["tensors"]
        }
        return {tag: points for tag, points in found.items() if points}

    return read


def data_server(folder):
    """What TensorBoard shows by default, from a server that is started for this one reading."""
    import grpc
    import tensorboard_data_server
    from tensorboard.context import RequestContext
    from tensorboard.data.grpc_provider import GrpcDataProvider, make_stub

    with tempfile.TemporaryDirectory() as scratch:
        port_file = Path(scratch, "port")
        options = [f"--logdir={folder}", "--reload=once", "--host=127.0.0.1", "--port=0", f"--port-file={port_file}"]
        command = [tensorboard_data_server.server_binary(), *options, "--verbose", "--die-after-stdin"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
            assert any("Finished load cycle" in line for line in server.stderr)
            while not (port_file.exists() and port_file.read_text().endswith("\n")):
                time.sleep(0.01)
            address = f"127.0.0.1:{int(port_file.read_text())}"
            with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
                provider = GrpcDataProvider(address, make_stub(channel))
                runs = provider.read_scalars(RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000)
    return {tag: [(point.step, point.value) for point in points] for tag, points in runs["."].items()}
