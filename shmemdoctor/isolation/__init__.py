"""Disposable processes, with limits on time, memory and cores, for work that may crash or hang."""
