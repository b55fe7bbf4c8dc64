"""Triton kernels for a GPU in 16-bit precision. Their references are in `model/attention.py` and `model/sublayers.py`.

They are `torch.library.triton_op`s, so compiled code launches them directly. No sum uses atomics, so results are
bitwise reproducible. Token offsets are 64-bit. A name that starts with `d_` is a gradient.
"""
