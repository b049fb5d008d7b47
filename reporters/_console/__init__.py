"""A run as it goes, on a terminal or in plain lines."""
