"""Each module makes one of the interfaces that a script may call answer for the virtual GPU."""
