"""The behaviour that differs between classification and regression: outputs, link, loss, calibration and metrics."""
