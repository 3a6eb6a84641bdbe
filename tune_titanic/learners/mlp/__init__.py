"""The MLP learner: its specification, training back ends and inference."""
