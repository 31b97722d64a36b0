"""The world model: its networks, fitting, environments and trust report."""
