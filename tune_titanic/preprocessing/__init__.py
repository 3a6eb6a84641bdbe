"""Encoding of a table's values as the numeric inputs of a learner."""
