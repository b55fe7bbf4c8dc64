"""Readers for each supported format of raw text and of pretokenized examples."""
