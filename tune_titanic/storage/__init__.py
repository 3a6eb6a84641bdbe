"""The run directory: settings, the encoded table, the study, and each completed trial's checkpoint."""
