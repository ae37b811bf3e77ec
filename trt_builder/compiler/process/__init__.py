"""The build process and its workers."""
