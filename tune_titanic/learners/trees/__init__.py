"""Gradient boosting and extremely randomized trees: trained by a library, then stored and run as plain arrays."""
