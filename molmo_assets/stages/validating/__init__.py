"""A verdict on each episode."""
