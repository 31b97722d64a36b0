"""Learners whose networks take any number of entities, and so go on from one task to the next."""
