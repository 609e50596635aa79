"""Gives a kernel that does not fit another binary, in the user's own process, at the moment that it is loaded.

The launch stays as it is: its grid, tiles, warps, hooks and tensors. `building` makes the binary, for `run` and for
`check` alike. The hooks bring each failure to `rebuilding`, which asks `healer` whether it is the tool's to heal.
`grids` sends a launch with a long grid to a binary of its own.
`unfinished` and `twins` spare the program's own compiles the work that nothing would use.
"""
