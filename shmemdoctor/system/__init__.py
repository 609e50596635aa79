"""Gets into Python processes, by replacing attributes and starting programs. It needs only the standard library."""
