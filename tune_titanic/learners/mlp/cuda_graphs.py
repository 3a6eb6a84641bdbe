"""CUDA graph capture."""

from collections.abc import Callable
from functools import cache

import torch

_WARM_UP_CALL_COUNT = 3


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return the process-wide capture stream. cuBLAS allocates a workspace per stream, so trials share one."""
    return torch.cuda.Stream()


def capture_graph(function: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Capture `function` in a CUDA graph. The warm-up calls execute it, so the caller must reset what it mutates."""
    stream = _get_capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_CALL_COUNT):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph
