"""Keeps a checked program from changing the user's files and services. It guards against accidents, not attackers.

A seccomp filter stops each system call that names a path, an address or a process. A tracer then lets it pass, points
it at a throw-away layer, or refuses it. Behind the tracer stands Landlock, where the kernel has it.
"""
