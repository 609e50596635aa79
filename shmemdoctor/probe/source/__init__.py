"""What can be read from source code without running it."""
