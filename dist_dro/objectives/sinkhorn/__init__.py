"""Generalised Sinkhorn DRO."""
