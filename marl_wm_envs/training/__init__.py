"""A folder in which training leaves its record, and from which it resumes."""
