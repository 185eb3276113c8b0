"""What happens to an episode between its source and a format."""
