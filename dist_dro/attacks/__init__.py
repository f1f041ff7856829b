"""Searches for the worst point of a ball."""
