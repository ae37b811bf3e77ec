"""The tactics for attention."""
