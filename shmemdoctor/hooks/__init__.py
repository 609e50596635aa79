"""Ways into a Python process: replacing attributes, and starting programs. Only the standard library is used."""
