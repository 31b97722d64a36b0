"""Specs, layouts, policies, evaluation, rendering and errors: what every other layer shares."""
