"""Lets the loops of transformers run on made-up values: evaluation, early stopping and `generate`.

A loop that such a value could end goes on to its last turn, and so makes every launch that a shorter one could. What it
returns is followed like any other read.
"""

import numbers
import sys
import threading
from typing import Any

import torch
from torch.utils._pytree import tree_map

from shmemdoctor.made_up.callees import runs_kernels
from shmemdoctor.made_up.floats import Uncomputed, UncomputedCount, is_uncomputed
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import EXACT, Origins
from shmemdoctor.virtual_gpu.reads import Reads

_MOST_TOKENS = 1024


def follow_transformers(patches: Monkeypatches, reads: Reads) -> None:
    patches.when_imported("transformers.trainer", lambda module: _Training(reads).install(patches, module))
    patches.when_imported("transformers.generation.utils", lambda module: _Generation(reads).install(patches, module))


class _Training:
    """The Trainer evaluates in NumPy, where there are no marks. Its results get them back."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads

    def install(self, patches: Monkeypatches, module: Any) -> None:
        stopper = sys.modules["transformers.trainer_callback"].EarlyStoppingCallback
        patches.wrap(stopper, "check_metric_value", self._check_patience)
        patches.wrap(module.Trainer, "evaluation_loop", self._evaluate)
        patches.wrap(module.Trainer, "predict", self._predict)

    def _check_patience(
        self, check: Any, callback: Any, args: Any, state: Any, control: Any, metric_value: Any
    ) -> None:
        if not is_uncomputed(metric_value):
            check(callback, args, state, control, metric_value)

    def _evaluate(self, loop: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        output, origins = self._with_origins(loop, trainer, *arguments, **options)
        if not origins:
            return output
        if self._reads.analysed(lambda: runs_kernels(trainer.compute_metrics), True):
            self._reads.decide(origins, "run no kernel or model in compute_metrics, which is given the predictions")
        output.metrics.update(tree_map(lambda value: self._marked(value, origins), output.metrics))
        return output

    def _marked(self, metric: Any, origins: Origins) -> Any:
        if is_uncomputed(metric) or metric is None:
            return metric
        if isinstance(metric, numbers.Real):
            kind = UncomputedCount if isinstance(metric, numbers.Integral) else Uncomputed
            return kind(float(metric), origins, self._reads)
        self._reads.decide(origins, "return only numbers from compute_metrics")  # a text has no room for marks
        return metric

    def _predict(self, *arguments: Any, **options: Any) -> Any:
        output, origins = self._with_origins(*arguments, **options)
        if origins:
            self._reads.returned(next(sites.frames()), "predict", origins, "held")
        return output

    def _with_origins(self, loop: Any, *arguments: Any, **options: Any) -> tuple[Any, Origins]:
        before, self._reads.shown = self._reads.shown, EXACT
        try:
            return loop(*arguments, **options), self._reads.shown
        finally:
            self._reads.shown |= before


class _Generation:
    """No made-up token ends a text, so the length of the text is made up too."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._passed: dict[int, list[Origins]] = {}
        """Each thread that is generating has let these tokens pass."""

    def install(self, patches: Monkeypatches, module: Any) -> None:
        criteria = vars(sys.modules["transformers.generation.stopping_criteria"])
        for name in criteria.keys() & {"EosTokenCriteria", "StopStringCriteria"}:  # from 4.39 and 4.41
            patches.wrap(criteria[name], "__call__", self._is_finished)
        patches.wrap(module.GenerationMixin, "generate", self._generate)

    def _is_finished(self, check: Any, criterion: Any, input_ids: Any, *arguments: Any, **options: Any) -> Any:
        origins, passed = marks.origins_of(marks.storages_in([input_ids])), self._passed.get(threading.get_ident())
        if not origins or passed is None or len(passed) >= _MOST_TOKENS:
            return check(criterion, input_ids, *arguments, **options)
        passed.append(origins)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    def _generate(self, generate: Any, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() in self._passed:  # a draft model's, whose tokens the outer call reads
            return generate(*arguments, **options)
        passed = self._passed.setdefault(threading.get_ident(), [])
        try:
            output = generate(*arguments, **options)
        finally:
            del self._passed[threading.get_ident()]
        if passed:
            self._reads.returned(next(sites.frames()), "generate", EXACT.union(*passed), "plain")
        return output
