"""Test metrics, clean and under attack."""
