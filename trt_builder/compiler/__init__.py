"""The build process: survey, trace, export, check and tune."""
