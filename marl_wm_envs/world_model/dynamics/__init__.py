"""The protocol that a kind of model follows, and one file or folder for each kind."""
