"""The dataset, recording, and one reader per format."""
