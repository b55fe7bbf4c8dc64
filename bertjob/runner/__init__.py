"""Assembles a job's data, model and trainer, and runs one launch of it."""
