"""Lets virtual ranks work together. Their groups use gloo, and say that they have the backend that was asked for."""

import functools
import re
import socket
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from shmemdoctor.program.rounds import Round
from shmemdoctor.system.digests import digest
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import named_arguments
from shmemdoctor.tensors.marks import EXACT, Origins
from shmemdoctor.virtual_gpu.reads import Ledger, Reads

_NO_MEMBER_SINCE = "2.14.0a0"
_splits: Counter[str] = Counter()
NAMESPACES = ("c10d", "_c10d_functional")
_BETWEEN_TWO = re.compile(r"i?send|i?recv.*|batch_p2p.*|.*barrier_?")
_LACKING = re.compile(r"support|Cannot use|not implemented|Invalid scalar type|Unhandled", re.IGNORECASE)


def run_groups_on_gloo(patches: Monkeypatches, reads: Reads) -> None:
    if not dist.is_available():
        return

    def send(original: Any, group: Any, tensors: Any, *rest: Any, **options: Any) -> Any:
        reads.ledger.add(_message_key(tensors), marks.origins_of(marks.storages_in(tensors)))
        return original(group, tensors, *rest, **options)

    def receive(original: Any, group: Any, tensors: Any, *rest: Any, **options: Any) -> Any:
        return _Arrival(original(group, tensors, *rest, **options), tensors, reads)

    patches.wrap(dist.distributed_c10d, "_new_process_group_helper", _new_group)
    patches.wrap(dist.ProcessGroup, "barrier", _barrier)
    patches.wrap(dist.ProcessGroup, "send", send)
    for name in ("recv", "recv_anysource"):
        patches.wrap(dist.ProcessGroup, name, receive)
    patches.wrap(torch.UntypedStorage, "resize_", _resize)
    patches.wrap(torch.UntypedStorage, "size", lambda size, storage: getattr(storage, "_virtual_size", size(storage)))
    patches.wrap(torch.TypedStorage, "_size", _elements)
    for home in (dist, dist.distributed_c10d):
        patches.set(home, "is_nccl_available", lambda: True)
    for home in (dist, dist.distributed_c10d, dist.device_mesh):
        if hasattr(home, "split_group"):
            patches.set(home, "split_group", _split_group)
    patches.set(dist.distributed_c10d, "_get_split_source", lambda _: None)  # only NCCL's groups are made so


def _new_group(make: Any, size: int, rank: int, ranks: Any, backend: Any, *rest: Any, **options: Any) -> Any:
    if str(backend) == "fake":
        return make(size, rank, ranks, backend, *rest, **options)
    options.pop("backend_options", None)
    device = options.pop("device_id", None)  # torch would have gloo connect to it
    group, store = make(size, rank, ranks, dist.Backend("gloo"), *rest, **options)
    known = dist.distributed_c10d._world.pg_map
    if group in known:
        known[group] = "nccl" if str(backend) == "undefined" else backend, store
        if device is not None:
            group.bound_device_id = device
    return group, store


def _split_group(
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: Any = None,
) -> Any:
    """Makes the groups anew. Only the parent's ranks call this, so the others must not be needed."""
    c10d = dist.distributed_c10d
    if not split_ranks:
        raise ValueError("split_ranks cannot be None or empty")
    if not c10d._get_default_group().bound_device_id:
        raise RuntimeError("No device associated with the default pg, not safe to split any process groups")
    parent = parent_pg or c10d._get_default_group()
    members = dist.get_process_group_ranks(parent)
    own = next((split for split in split_ranks if parent.rank() in split), None)
    # All the parent's ranks count its splits alike, whichever other groups they are in.
    _splits[parent.group_name] += 1
    if own is None:
        return dist.GroupMember.NON_GROUP_MEMBER if torch.__version__ >= _NO_MEMBER_SINCE else None
    ranks = [members[rank] for rank in own]
    name = f"{parent.group_name}:split:{_splits[parent.group_name]}:{min(ranks)}"
    backend = dist.Backend(backend or dist.get_backend(parent))
    group, _ = c10d._new_process_group_helper(
        len(ranks),
        own.index(parent.rank()),
        ranks,
        backend,
        c10d._get_default_store(),
        name,
        timeout=timeout or c10d._get_default_timeout(dist.Backend("gloo")),
        device_id=parent.bound_device_id,
        group_desc=group_desc,
    )
    c10d._world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(ranks)}
    return group


def _barrier(barrier: Any, group: Any, *given: Any, **options: Any) -> Any:
    for one in (*given, *options.values()):
        if hasattr(one, "device_ids"):
            one.device, one.device_ids = torch.device("cpu"), []
    return barrier(group, *given, **options)


def _resize(resize: Any, storage: Any, size: int) -> Any:
    """FSDP frees a parameter and allocates it again. One that takes no memory cannot be resized, and need not be."""
    if not hasattr(storage, "_virtual_lazy") or size > storage.nbytes():
        return resize(storage, size)
    storage._virtual_size = size
    return storage


def _elements(_original: Any, typed: Any) -> int:
    return int(typed._untyped_storage.size() // typed._element_size())


def _message_key(tensors: Any) -> str:
    return f"message {[(tensor.dtype, tensor.numel()) for tensor in tensors]}"


class _Arrival:
    """Stands for the work of receiving. The tensors get the marks of whatever has been sent with their size."""

    def __init__(self, work: Any, tensors: Any, reads: Reads) -> None:
        self._work, self._tensors, self._reads = work, tensors, reads

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, getattr(self._work, name))

    def _call(self, method: Any, *given: Any, **options: Any) -> Any:
        result = method(*given, **options)
        self._reads.written(marks.storages_in(self._tensors), self._reads.ledger.get(_message_key(self._tensors)))
        return result


class Collective:
    """Describes one call of a collective operator. Ranks exchange their marks, and only exact values travel."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._func, self._name = func, func.__name__.partition(".")[0]
        named = named_arguments(func, args, kwargs)
        self.group: Any = None if _BETWEEN_TWO.fullmatch(self._name) else _group_in(named)
        given = [named.get(one.name) for one in func._schema.arguments if "Tensor" in str(one.type)]
        given = [value for value in given if value is not None]
        self.is_functional = func.namespace != "c10d"
        self.inputs = given[:1] if self.is_functional else given[1:2] or given[:1]
        self.outputs = [] if self.is_functional else given[:1]
        """The outputs are written in place, though the schema does not say so."""
        source = named.get("root_rank", named.get("src"))
        if self.group and self._name.startswith("broadcast") and source != self.group.rank():
            self.inputs = []

    def exchange(self, own: Origins, ledger: Ledger) -> Origins:
        """Returns the marks of all ranks. A rank sends only the number under which it has entered its own."""
        if self.group is None or self.group.size() == 1:
            return own
        number = int(digest(repr(sorted(map(repr, own))))[:14], 16) if own else 0
        ledger.add(f"collective {number}", own)
        numbers = [torch.zeros(1, dtype=torch.int64) for _ in range(self.group.size())]
        self.group.allgather([numbers], [torch.tensor([number])]).wait()
        return EXACT.union(*(ledger.get(f"collective {one}") for one in set(map(int, numbers)) - {0}))

    def run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Waits for the result, so that a failure shows here. What only NCCL can do raises NotImplementedError."""
        averages = [not self.is_functional and _is_average(one) for one in args]  # gloo may lack them, so it sums
        args = [torch.classes.c10d.ReduceOp() if is_it else one for one, is_it in zip(args, averages, strict=True)]
        try:
            result = self._func(*args, **kwargs)
            if self.is_functional:
                for tensor in marks.tensors_in([result]):
                    torch.ops._c10d_functional.wait_tensor(tensor)
            else:
                dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        except (RuntimeError, ValueError) as error:
            if _LACKING.search(str(error)):
                raise NotImplementedError(str(error)) from error
            raise
        for tensor in marks.tensors_in(self.outputs if any(averages) else ()):
            tensor.div_(self.group.size(), rounding_mode=None if tensor.is_floating_point() else "trunc")
        return result

    def as_if_done(self) -> Any:
        """Returns what an operator of c10d returns."""
        future = torch.futures.Future()
        future.set_result(list(marks.tensors_in(self.outputs)))
        work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
        return (*self.outputs, work) if len(self._func._schema.returns) > 1 else work


def _is_average(value: Any) -> bool:
    is_reduction = isinstance(value, torch.ScriptObject) and value._type().name() == "ReduceOp"
    return is_reduction and value.op() == int(dist.ReduceOp.AVG)


def _group_in(named: dict[str, Any]) -> Any:
    group = named.get("process_group", named.get("group_name"))
    if isinstance(group, str):
        return torch._C._distributed_c10d._resolve_process_group(group)
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def take_turns_at_ports(patches: Monkeypatches, round_: Round) -> None:
    """A script runs for several devices at once. One that opens a fixed port waits until it is the only one."""

    def bind(original: Any, endpoint: Any, address: Any) -> Any:
        if isinstance(address, tuple) and address[1:] and address[1]:
            round_.take_turn()
        return original(endpoint, address)

    def connect(original: Any, *arguments: Any, **options: Any) -> Any:
        round_.take_turn()
        return original(*arguments, **options)

    patches.wrap(socket.socket, "bind", bind)
    if torch.distributed.is_available():
        patches.wrap(torch.distributed.TCPStore, "__init__", connect)
