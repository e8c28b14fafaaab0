"""Static groups of a sweep."""
