"""The tuner, which times each tactic on the user's card."""
