"""The data pipeline, from input files through the token store to masked examples. It does not import torch."""
