"""SOLAR: CQL in a world model, with shaping that sets in on a plateau."""
