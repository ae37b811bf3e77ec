"""Traced blocks as FX graphs: our operators, the signatures of calls, and saving and loading."""
