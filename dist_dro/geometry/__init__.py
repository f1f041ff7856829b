"""The sets that a row may move in."""
