"""Model families, their operators and kernels, and loading from transformers."""
