"""Scan, reduce, select and replay: the computation that every objective shares."""
