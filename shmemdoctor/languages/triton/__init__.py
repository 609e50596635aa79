"""Puts Triton behind the language interface. `language.py` is the way in."""
