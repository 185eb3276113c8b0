"""A synthetic sample in the layout of the release, and a loopback hub to serve it."""
