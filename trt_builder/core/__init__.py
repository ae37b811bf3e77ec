"""Errors, profiles, records and settings: plain data."""
