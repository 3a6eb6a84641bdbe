"""Utilities that are independent of tables and models."""
