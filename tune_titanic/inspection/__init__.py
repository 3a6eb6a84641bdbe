"""The importance of columns and of hyperparameters."""
