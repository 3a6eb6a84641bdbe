"""Conversion of a file or a DataFrame to an encoded dataset with a split plan."""
