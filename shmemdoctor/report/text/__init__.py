"""These modules draw the parts of a report for the terminal."""
