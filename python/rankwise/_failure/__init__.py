"""Evidence of how a rank fails: its exceptions, exits and collectives."""
