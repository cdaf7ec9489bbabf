"""CUDA graphs of the layers, one per window size, captured on first use."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

# A larger step keeps the GPU busy for longer than its launches take, and runs uncaptured.
WINDOWS = (16, 32, 64, 96, 128, 192, 256, 384, 512)


def window_for(tokens: int) -> int | None:
    return next((window for window in WINDOWS if window >= tokens), None)


class Captured(NamedTuple):
    inputs: Tensor
    replay: Callable[[], None]
    output: Tensor


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collecting a dropped model destroys its graphs, which would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaRecorder:
    """Captures graphs that share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)

    def record(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Call `function` once beforehand, so that the libraries it uses have set themselves up.

        Not on this stream, though: the workspace that cuBLAS makes for it must lie in our pool,
        where it stays valid when torch.compile frees all workspaces.
        """
        graph = torch.cuda.CUDAGraph()
        with (
            _without_garbage_collection(),
            torch.cuda.device(self.device),
            torch.inference_mode(False),  # or torch 2.10 cannot capture outside it afterwards
            torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            torch.inference_mode(),
        ):
            output = function()
        return graph.replay, output


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class Graphs:
    def __init__(self, recorder: CudaRecorder) -> None:
        self._recorder = recorder
        self._captured: dict[torch.Size, Captured] = {}

    def run(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """`function` of the inputs, copied to the device. The next run overwrites the result.

        Running `function` twice on the same inputs must do no harm.
        """
        captured = self._captured.get(inputs.shape)
        if captured is None:
            static = inputs.to(self._recorder.device, copy=True)
            function(static)  # what it allocates for good must lie outside the graphs' pool
            captured = Captured(static, *self._recorder.record(lambda: function(static)))
            self._captured[inputs.shape] = captured
        captured.inputs.copy_(inputs, non_blocking=True)
        captured.replay()
        return captured.output
