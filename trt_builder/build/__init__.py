"""From a request to an engine in the store: the job queue in the host, and the work of the build process."""
