"""All that notices a change to a network, or a fault in its result."""
