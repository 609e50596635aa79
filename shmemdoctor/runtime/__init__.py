"""What runs inside the user's own process."""
