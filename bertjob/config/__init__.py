"""Job configuration: schema, loading, validation, recipes and phases. This package does not import torch."""
