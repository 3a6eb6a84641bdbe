"""The Python interface. The command line is a thin layer on it."""
