"""CUDA graphs on a CPU. As on a GPU, a replay repeats the captured operators on the same memory and runs no model code.

Run as a script, this module is the `bertjob` command with these graphs installed.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bertjob.training import cuda_graphs


class FakeGraph(TorchDispatchMode):
    """A `torch.cuda.CUDAGraph` that records operator calls while it is the active dispatch mode."""

    replay_count = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a tensor's value"
        options = options or {}
        result = operator(*arguments, **options)
        # Store aliases, so that autograd sees the reference counts that it would without the recording.
        aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options, result))
        self.calls.append((operator, *aliases))
        return result

    @torch.no_grad()
    def replay(self):
        """Repeat the recorded calls, and write their results to the recorded output buffers."""
        FakeGraph.replay_count += 1
        for operator, arguments, options, buffers in self.calls:
            for buffer, result in zip(tree_leaves(buffers), tree_leaves(operator(*arguments, **options)), strict=True):
                if isinstance(buffer, torch.Tensor) and not operator.is_view and buffer is not result:
                    buffer.copy_(result)


class FakeEvent:
    """A `torch.cuda.Event` that asserts that it is recorded before anything waits for it."""

    def __init__(self, external):
        self.is_recorded = False

    def record(self):
        self.is_recorded = True

    def wait(self):
        assert self.is_recorded


@contextmanager
def capture_graph(graph, pool, stream, capture_error_mode):
    """Record the operator calls of this context in `graph`, as `torch.cuda.graph` does."""
    with torch.random.fork_rng(devices=[]), graph:  # a real capture does not advance the generator
        yield


def install_fake_cuda(set_attribute=setattr):
    """Replace the CUDA API of the module `cuda_graphs` with these fakes, through `set_attribute`."""
    fake_cuda = SimpleNamespace(CUDAGraph=FakeGraph, Event=FakeEvent, graph=capture_graph, stream=nullcontext)
    fake_cuda.Stream = fake_cuda.current_stream = fake_cuda.graph_pool_handle = lambda: None
    fake_torch = SimpleNamespace(cuda=fake_cuda, zeros_like=torch.zeros_like, _foreach_zero_=torch._foreach_zero_)
    set_attribute(cuda_graphs, "torch", fake_torch)
    set_attribute(cuda_graphs, "has_graph_support", lambda device: True)


if __name__ == "__main__":
    from bertjob.cli.main import main
    from bertjob.distributed import gradient_reducer
    from bertjob.training import kernel_selection

    install_fake_cuda()
    gradient_reducer.BUCKET_MEGABYTES = 0.01  # so that a tiny model has several buckets
    kernel_selection.MIN_JOB_SECONDS = torch.inf  # so that no trials run
    main()
