"""A model that no other family describes. Its repeated blocks are each one part, as a real call reaches them."""

from .blockwise import BlockwiseFamily

FAMILY = BlockwiseFamily(name="unknown", blocks={}, parts=())
