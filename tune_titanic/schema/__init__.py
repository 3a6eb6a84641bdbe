"""Column types, cell parsing, the target, duplicate rows and time order."""
