"""Collects the source lines around a failure."""

import itertools
import linecache
import os

from shmemdoctor.model import Excerpt, Launch
from shmemdoctor.source.sites import Sites

_AROUND, _LONGEST_LINE, _MOST_SITES = 3, 300, 40


def excerpts_for(launch: Launch, sites: Sites) -> tuple[Excerpt, ...]:
    largest = sorted(launch.buffers, key=lambda buffer: -buffer.size)[:_MOST_SITES]
    wanted: dict[str, set[int]] = {}
    for site in (*(buffer.source for buffer in largest), launch.site):
        file, _, line = (site or "").rpartition(":")
        if line.isdigit():
            wanted.setdefault(file, set()).update(range(max(1, int(line) - _AROUND), int(line) + _AROUND + 1))
    excerpts = []
    for file, numbers in wanted.items():
        lines = linecache.getlines(os.path.join(sites.root, file))
        present = sorted(number for number in numbers if number <= len(lines))
        for _, stretch in itertools.groupby(enumerate(present), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in stretch]
            excerpts.append(Excerpt(file, run[0], "\n".join(lines[n - 1].rstrip()[:_LONGEST_LINE] for n in run)))
    return tuple(excerpts)
