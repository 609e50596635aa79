"""Holds the scripts that put a model through an engine. They import each other, and nothing else of shmemdoctor.

    python with_ENGINE.py FOLDER [--dtype D] [--trust-remote-code] [the engine's own flags]

FOLDER holds a config.json, and no tokenizer or weights. A driver tells how far it came in lines of its output:

    covered: TEXT     after each step that it has finished
    skipped: TEXT     for a step that it leaves out, with the reason
    widened: TEXT     the same, where the reason is that the engine holds quantized weights in 16 bits
    assumed: A=B      for a variable that it had to set, and that the command to paste then sets too
    unknown: REASON   if kernels that the engine would launch are out of reach, which is a gap
    refused: REASON   if the engine refuses this model on this GPU, as it would on the real one; it then exits with 1
"""
