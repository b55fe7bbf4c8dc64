"""Launch configurations, by operator, tile set and kernel. This module does not import Triton.

The set `triton` was measured on an H100. Other devices sweep all sets, which need progressively fewer resources.
"""

TILES: dict[str, dict[str, dict[str, dict[str, int]]]] = {
    "attention": {
        # `single_tile_backward` computes all three gradients, where BLOCK_KEYS covers an entire sequence.
        "triton": {
            "forward": dict(BLOCK_QUERIES=128, BLOCK_KEYS=64, num_warps=4, num_stages=3),
            "query_backward": dict(BLOCK_QUERIES=64, BLOCK_KEYS=32, num_warps=4, num_stages=3),
            "key_backward": dict(BLOCK_QUERIES=32, BLOCK_KEYS=64, num_warps=4, num_stages=2),
            "single_tile_backward": dict(BLOCK_QUERIES=32, BLOCK_KEYS=128, num_warps=4, num_stages=3),
        },
        "triton-small": {
            "forward": dict(BLOCK_QUERIES=64, BLOCK_KEYS=64, num_warps=4, num_stages=2),
            "query_backward": dict(BLOCK_QUERIES=64, BLOCK_KEYS=64, num_warps=4, num_stages=2),
            "key_backward": dict(BLOCK_QUERIES=64, BLOCK_KEYS=64, num_warps=4, num_stages=2),
            "single_tile_backward": dict(BLOCK_QUERIES=32, BLOCK_KEYS=128, num_warps=8, num_stages=2),
        },
    },
    "feed_forward": {
        # Two programs fit a multiprocessor, so that one runs its matmul while the other computes GELU.
        "triton": {
            "forward": dict(BLOCK_M=128, BLOCK_N=128, BLOCK_K=64, num_warps=8, num_stages=3),
            "backward": dict(BLOCK_M=128, BLOCK_N=128, BLOCK_K=64, num_warps=8, num_stages=3),
        },
        "triton-medium": {
            "forward": dict(BLOCK_M=128, BLOCK_N=128, BLOCK_K=32, num_warps=4, num_stages=4),
            "backward": dict(BLOCK_M=128, BLOCK_N=128, BLOCK_K=32, num_warps=4, num_stages=4),
        },
        "triton-small": {
            "forward": dict(BLOCK_M=128, BLOCK_N=64, BLOCK_K=32, num_warps=4, num_stages=3),
            "backward": dict(BLOCK_M=128, BLOCK_N=64, BLOCK_K=32, num_warps=4, num_stages=3),
        },
    },
    "layer_norm": {
        "triton": {"forward": dict(BLOCK_ROWS=2, num_warps=4), "backward": dict(BLOCK_ROWS=4, num_warps=4)},
        "triton-small": {"forward": dict(BLOCK_ROWS=1, num_warps=4), "backward": dict(BLOCK_ROWS=2, num_warps=8)},
    },
}
