"""Metric objects, built-in and the user's."""
