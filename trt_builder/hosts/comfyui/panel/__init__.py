"""The sidebar's panel, and the texts under the nodes."""
