"""Logs in a table, from the file to a Dataset."""
