"""Views of our environments for other libraries."""
