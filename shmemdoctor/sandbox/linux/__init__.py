"""Wraps the parts of Linux that the sandbox is made of: seccomp, ptrace and Landlock."""
