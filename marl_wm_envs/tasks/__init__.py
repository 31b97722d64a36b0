"""One adapter per simulator family, their scripted policies, and the registry."""
