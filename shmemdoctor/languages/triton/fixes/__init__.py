"""Turns a working setting into an edit or a recipe, and applies recipes in the user's process."""
