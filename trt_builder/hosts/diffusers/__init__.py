"""diffusers' pipelines, their networks alone, and any other module with repeated blocks."""
