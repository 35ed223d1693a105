"""What this installation has, whether it is right, and what it costs."""
