"""Why the interpreter gave no result."""


class InterpreterError(Exception):
    pass


class OutOfBoundsError(InterpreterError):
    pass
