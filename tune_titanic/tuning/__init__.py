"""Search spaces, and running trials with Ray Tune and Optuna. No other part of the package imports Ray."""
