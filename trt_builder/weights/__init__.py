"""Borrowing the host's weights, and the formats that they are stored in."""
