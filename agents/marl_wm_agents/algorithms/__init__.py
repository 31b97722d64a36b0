"""One file for each algorithm. `registry.py` lists them."""
