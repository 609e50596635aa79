"""Gives a kernel that does not fit another binary, in the user's own process, at the moment that it is loaded.

The launch stays as it is: its grid, tiles, warps, hooks and tensors. `building` makes the binary, for `run` and for
`check` alike. `healer` decides whether an overflow is the tool's to heal, and the hooks bring the overflows to it.
`unfinished` and `twins` spare the program's own compiles the work that nothing would use.
"""
