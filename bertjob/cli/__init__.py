"""The command-line interface. Commands import lazily, so that `--help` and job errors do not wait for torch."""
