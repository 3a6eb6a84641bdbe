"""The learner interface, cross-validation, and the built-in learners."""
