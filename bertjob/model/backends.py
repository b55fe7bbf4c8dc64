"""The backends of the three replaceable operators, by name, and which of them a device supports."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from bertjob.filesystem import compute_file_digest, compute_fingerprint
from bertjob.model import attention, sublayers
from bertjob.model.kernels.tiles import TILES

type Candidate = tuple[str, tuple[str, ...]]  # an operator, and the names of one backend's tile sets to sweep


class KernelConfig(NamedTuple):
    """The name of each operator's backend."""

    attention: str = "padded"
    feed_forward: str = "torch"
    layer_norm: str = "torch"

    def format_summary(self) -> str:
        """Return the three backend names as text for the log."""
        return f"{self.attention} attention, {self.feed_forward} feed-forward, {self.layer_norm} layer norm"


TORCH_BACKENDS: dict[str, dict[str, Callable[..., Any]]] = {
    "attention": {
        "padded": attention.padded_attention,
        "flash": attention.flash_attention,
        "efficient": attention.memory_efficient_attention,
        "varlen": attention.varlen_attention,
    },
    "feed_forward": {"torch": sublayers.feed_forward},
    "layer_norm": {"torch": sublayers.residual_layer_norm},
}
# The plain path uses the first of these that passes a self-check, or else padded attention.
DEFAULT_ATTENTION_BACKENDS = {"cuda": ["flash", "efficient"], "cpu": []}


def get_backend(operator: str, name: str) -> Callable[..., Any]:
    """Return the backend `name` of `operator`. A name that is not in `TORCH_BACKENDS` is a Triton tile set."""
    return TORCH_BACKENDS[operator].get(name) or _load_triton_backend(operator, name)


@cache
def _load_triton_backend(operator: str, name: str) -> Callable[..., Any]:
    module = import_module(f"bertjob.model.kernels.{operator}")  # lazily, since CPU builds of torch have no Triton
    return partial(getattr(module, f"fused_{operator}"), tile_set=name)


@cache
def compute_source_fingerprint() -> str:
    """Return a hash of this package's source, since the compiler's cache key omits the code of custom operators."""
    return compute_fingerprint([compute_file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])


def list_candidates(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> list[Candidate]:
    """Return the alternatives to the plain path that support the model `config` in `dtype` on `device`."""
    # In fp32, Triton's matmuls would round their inputs to TF32.
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return []
    candidates: list[Candidate] = [] if config.attention_probs_dropout_prob else [("attention", ("varlen",))]
    has_aligned_rows = config.hidden_size % 8 == config.intermediate_size % 8 == 0  # for tensor descriptors
    is_supported = {
        "attention": config.hidden_size // config.num_attention_heads in (16, 32, 64, 128),
        "feed_forward": config.hidden_act == "gelu" and has_aligned_rows,
        "layer_norm": config.hidden_size <= 8192,
    }
    is_hopper = torch.cuda.get_device_capability(device) == (9, 0)
    for operator, tile_sets in TILES.items():
        if is_supported[operator] and find_spec("triton"):
            candidates.append((operator, ("triton",) if is_hopper else tuple(tile_sets)))
    return candidates
