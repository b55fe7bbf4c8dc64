"""`training.initialization: informed`: initial parameters for a stock BERT, computed from corpus statistics.

A randomly initialized BERT plateaus for thousands of steps at the unigram loss, until some heads learn to attend to
neighboring tokens, and then needs many occurrences of each token to learn its embedding. Here those heads start on
their neighbors, and the token embeddings and the output bias start from token counts of the training text.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import BertForPreTraining

from bertjob.batch import Array


class ContextWindow(NamedTuple):
    """The tokens at `distances` from a token, as features with this `weight`."""

    distances: tuple[int, ...]
    weight: float
    is_directional: bool  # left and right contexts are separate features


MAX_COUNTED_TOKENS = 20_000_000
NEIGHBOR_OFFSETS = [(-1, 1, -2, 2), (-1, 1)]  # that the first heads attend to, in even and in odd layers
NEIGHBOR_LOGIT = 14.0  # a head's attention logit at its offset
TOKEN_EMBEDDING_NORM = 1.4
POSITION_ENERGY = 0.3  # the squared norm of a position embedding, relative to that of a token embedding
CONTEXT_WINDOWS = [
    ContextWindow(distances=(1,), weight=1.0, is_directional=True),
    ContextWindow(distances=(2,), weight=0.6, is_directional=True),
    ContextWindow(distances=(3, 4, 5, 6), weight=0.5, is_directional=False),
]
COUNT_SMOOTHING = 0.5
MIN_PMI = 0.2
SVD_OVERSAMPLING = 32
SVD_ITERATIONS = 4


@torch.no_grad()
def initialize_from_corpus(model: BertForPreTraining, token_ids: Array) -> None:
    """Set the embeddings, output bias and first heads of `model` from `token_ids`, which is contiguous text."""
    config, embeddings = model.config, model.bert.embeddings
    hidden_size = config.hidden_size
    head_dim = hidden_size // config.num_attention_heads
    frequency_count = min(head_dim, hidden_size // 4) // 2
    position_dim = 2 * frequency_count  # the first hidden dimensions hold only the position, as cosines and sines
    frequencies = torch.from_numpy(np.geomspace(2, 0.063, frequency_count)).float()
    token_counts = torch.from_numpy(np.bincount(token_ids, minlength=config.vocab_size))
    unigram_probabilities = normalize(token_counts + COUNT_SMOOTHING, p=1, dim=0)
    model.cls.predictions.bias.copy_(unigram_probabilities.log())

    token_embeddings = embeddings.word_embeddings.weight
    token_vectors = _compute_token_vectors(token_ids, unigram_probabilities, hidden_size - position_dim)
    # A random component separates tokens that have the same contexts, and is the only one of an unseen token.
    token_vectors = token_vectors + 0.3 * normalize(token_embeddings[:, position_dim:])
    token_embeddings[:, position_dim:] = TOKEN_EMBEDDING_NORM * normalize(token_vectors, eps=0.5)
    token_embeddings[:, :position_dim] = 0
    embeddings.token_type_embeddings.weight[:, :position_dim] = 0

    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    sinusoids = normalize(torch.cat([angles.cos(), angles.sin()], 1))
    position_embeddings = embeddings.position_embeddings.weight.zero_()
    position_embeddings[:, :position_dim] = sinusoids * TOKEN_EMBEDDING_NORM * POSITION_ENERGY**0.5

    position_energy_after_norm = hidden_size * POSITION_ENERGY / (1 + POSITION_ENERGY)
    gain = (NEIGHBOR_LOGIT * head_dim**0.5 / position_energy_after_norm) ** 0.5
    for layer_index, layer in enumerate(model.bert.encoder.layer):
        _initialize_neighbor_heads(layer.attention, NEIGHBOR_OFFSETS[layer_index % 2], frequencies, gain)


def _initialize_neighbor_heads(attention: Any, offsets: tuple[int, ...], frequencies: Tensor, gain: float) -> None:
    """Make head i of `attention` attend to the token at `offsets[i]`.

    Its key is the token's position embedding, and its query is that embedding rotated by the offset.
    """
    self_attention, position_dim = attention.self, 2 * len(frequencies)
    for projection, shifts in ((self_attention.query, offsets), (self_attention.key, [0] * len(offsets))):
        head_weights = projection.weight.chunk(self_attention.num_attention_heads)
        for head_weight, shift in zip(head_weights, shifts, strict=False):
            cos, sin = (shift * frequencies).cos().diag(), (shift * frequencies).sin().diag()
            rotation = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
            head_weight.zero_()[:position_dim, :position_dim] = gain * rotation
    self_attention.value.weight.mul_(2)[:, :position_dim] = 0
    attention.output.dense.weight.mul_(1.5)


def _compute_pmi_matrix(token_ids: Array, unigram_probabilities: Tensor) -> Tensor:
    """Return the pointwise mutual information of tokens and their contexts in `token_ids`, as a sparse matrix."""
    vocab_size, blocks = len(unigram_probabilities), []
    for distances, weight, is_directional in CONTEXT_WINDOWS:
        pair_codes = np.concatenate(
            [token_ids[:-distance].astype(np.int64) * vocab_size + token_ids[distance:] for distance in distances]
        )
        unique_codes, pair_counts = map(torch.from_numpy, np.unique(pair_codes, return_counts=True))
        pair_ids = torch.stack([unique_codes // vocab_size, unique_codes % vocab_size])
        expected_counts = unigram_probabilities[pair_ids].prod(0) * len(pair_codes)
        pmi = ((pair_counts + COUNT_SMOOTHING) / (expected_counts + COUNT_SMOOTHING)).log()
        is_significant = (pmi > MIN_PMI) & (pair_counts >= min(len(distances), 2))
        block = torch.sparse_coo_tensor(
            pair_ids[:, is_significant], weight * pmi[is_significant], (vocab_size, vocab_size)
        )
        blocks += [block, block.t()] if is_directional else [block + block.t()]
    matrix = torch.cat(blocks, 1).coalesce()
    row_indices, values = matrix.indices()[0], matrix.values()
    squared_row_norms = torch.zeros(vocab_size).index_add(0, row_indices, values**2)
    values.mul_(squared_row_norms[row_indices] ** -0.25)  # so that frequent tokens do not dominate the SVD
    return matrix


def _compute_token_vectors(token_ids: Array, unigram_probabilities: Tensor, vector_dim: int) -> Tensor:
    """Return unit vectors [vocab, `vector_dim`] from a truncated SVD of the PMI matrix, by subspace iteration."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that its sparse tensors are in beta
        pmi_matrix = _compute_pmi_matrix(token_ids, unigram_probabilities)
        matrix, transpose = pmi_matrix.to_sparse_csr(), pmi_matrix.t().coalesce().to_sparse_csr()
    basis = torch.randn(len(unigram_probabilities), vector_dim + SVD_OVERSAMPLING)
    for _ in range(SVD_ITERATIONS):
        basis = torch.linalg.qr(matrix @ (transpose @ basis)).Q
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ (matrix @ (transpose @ basis)))
    components = basis @ eigenvectors * eigenvalues.clamp(min=0) ** 0.25
    vectors = components[:, -vector_dim - 1 : -1]  # the largest component only encodes token frequency
    random_rotation = torch.linalg.qr(torch.randn(vector_dim, vector_dim)).Q
    return normalize(vectors) @ random_rotation[: vectors.shape[1]]
