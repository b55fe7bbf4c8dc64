"""Backends for kernel selection that are correct, incorrect or slow, or that raise, crash or hang.

Run as a script, this module is a kernel trial with them registered. Its arguments name the operators whose plain
backends are slowed down.
"""

import ctypes
import sys
import time

from bertjob.model import backends
from bertjob.model.attention import padded_attention
from bertjob.model.sublayers import feed_forward, residual_layer_norm

PLAIN_BACKENDS = {"attention": padded_attention, "feed_forward": feed_forward, "layer_norm": residual_layer_norm}


def add_delay(function, delay_seconds):
    """Return a wrapper that sleeps for `delay_seconds` before each call of `function`."""

    def call_after_delay(*arguments):
        time.sleep(delay_seconds)
        return function(*arguments)

    return call_after_delay


def _corrupt_one_token(*arguments):
    output = feed_forward(*arguments).clone()
    output[5] = output[6]
    return output


def _scale_gradient(projections, *arguments):
    return padded_attention([1.2 * tensor - 0.2 * tensor.detach() for tensor in projections], *arguments)


def _ignore_dropout(residual, branch, vectors, epsilon, dropout_state):
    return residual_layer_norm(residual, branch, vectors, epsilon, dropout_state._replace(probability=0.0))


def _raise_empty_error(*arguments):
    raise RuntimeError


def _read_null_pointer(*arguments):
    return ctypes.string_at(0)


FAKE_BACKENDS = {
    "attention": {
        "wrong-gradient": _scale_gradient,
        "raises": _raise_empty_error,
        "hangs": add_delay(padded_attention, 1e6),
    },
    "feed_forward": {"wrong-token": _corrupt_one_token, "crashes": _read_null_pointer},
    "layer_norm": {"no-dropout": _ignore_dropout},
}
for operator, function in PLAIN_BACKENDS.items():
    FAKE_BACKENDS[operator] |= {"correct": function, "triton-slow": add_delay(function, 0.1)}

if __name__ == "__main__":
    from bertjob.training.kernel_trial import serve_trial

    for operator, functions in FAKE_BACKENDS.items():
        if operator in sys.argv:
            functions |= dict.fromkeys(backends.TORCH_BACKENDS[operator], add_delay(PLAIN_BACKENDS[operator], 0.05))
        backends.TORCH_BACKENDS[operator] |= functions
    serve_trial()
