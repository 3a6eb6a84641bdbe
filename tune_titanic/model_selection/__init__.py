"""Split plans for validation."""
