"""Readers from files and in-memory objects to a `Table` of unparsed cells, and table writers."""
