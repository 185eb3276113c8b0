"""The verdicts where people read them: the trainer's masks and index, and the catalog."""
