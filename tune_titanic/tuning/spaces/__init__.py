"""Search spaces: their format, their validation, and sampling from them. See `docs/search-spaces.md`."""
