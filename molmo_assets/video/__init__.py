"""Video behind one interface, whichever library decodes it."""
