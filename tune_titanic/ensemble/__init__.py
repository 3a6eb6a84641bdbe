"""Ensemble selection from stored validation predictions, ensemble prediction, and bundles."""
