"""Runs work that may crash or hang in disposable processes, with limits on time, memory and cores."""
