"""The build process: analysis, trace, export, check and tune."""
