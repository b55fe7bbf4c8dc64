"""The training loop and its components: engine, optimizer, scheduler, metrics, checkpoints and kernel selection."""
