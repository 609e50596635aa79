"""Runs `shmemdoctor scan`, and writes to standard error when each cell of its table is filled in."""

import sys
import time

from shmemdoctor.cli import main
from shmemdoctor.cli.progress import PlainScan

PlainScan.measured = lambda _, run: print("filled", run.subject, time.time(), file=sys.stderr)
sys.argv[1:] = ["scan"]
main()
