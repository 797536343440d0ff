"""Measuring speculation against plain decoding."""
