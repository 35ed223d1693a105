"""MambaSR's head."""
