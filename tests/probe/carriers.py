"""Builds programs that carry a kernel's output into the tile of a later launch. `carriers.py FILE...` interprets them.

Each step turns `v` into the next `v`, and keeps its value. On the virtual GPU a value that is lost on the way is zero.
"""

import importlib.util
import json
import random
import re
import runpy
import sys

HEAD = """\
import collections, contextlib, copy, csv, ctypes, dataclasses, io, json, math, os, pathlib, pickle, queue, struct
import functools, shutil, statistics, string, threading, types
import numpy as np, torch, torch.distributed as dist, triton, triton.language as tl
GPU, PATH = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda", f"{__file__}.{os.getpid()}"
launched = []

@triton.jit
def total(x, out):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, 4))))

@triton.jit
def total_by_address(x, table):
    tl.store(tl.load(table).to(x.dtype), tl.sum(tl.load(x + tl.arange(0, 4))))

@triton.jit
def total_by_distance(x, base, distance):
    tl.store(base + tl.load(distance), tl.sum(tl.load(x + tl.arange(0, 4))))

@triton.jit
def _put(where, value):
    tl.store(where, value)

@triton.jit
def total_by_callback(x, out, load: tl.constexpr):
    load(out, tl.sum(tl.load(x + tl.arange(0, 4))))

@triton.jit
def sized(out, BLOCK: tl.constexpr):
    tl.store(out, BLOCK)

def launch(size):
    launched.append(size)
    sized[(1,)](torch.empty(1, device=GPU), BLOCK=size)

class Box:
    kept = 0
    def write(self, value): self.kept = value
    log = info = append = write
    def __lshift__(self, value): self.kept = value
    @property
    def later(self): return self.kept

def same(value): return value
def remember(value, into): into.append(value)
"""
# From the parts of the number, in `x`, to a tensor of one element.
SOURCES = {
    "argument": "total[(1,)](x, v)",
    "view": "total[(1,)](x, v.view(1, 1))",
    "address": "total_by_address[(1,)](x, torch.tensor([v.data_ptr()], device=GPU))",
    "storage_address": "total_by_address[(1,)](x, torch.tensor([v.untyped_storage().data_ptr()], device=GPU))",
    "distance": "total_by_distance[(1,)](x, x, torch.tensor([(v.data_ptr() - x.data_ptr()) // 8], device=GPU))",
    "callback": "total_by_callback[(1,)](x, v, _put)",
}
TENSORS = {
    "arithmetic": "v = (v * 2) // 2",
    "out": "w{n} = torch.zeros_like(v); torch.add(v, 0, out=w{n}); v = w{n}",
    "setitem": "w{n} = torch.zeros_like(v); w{n}[0] = v[0]; v = w{n}",
    "index": "v = torch.arange(1000, device=GPU)[v]",
    "through_host": "v = v.cpu().to(GPU)",
    "deepcopy": "v = copy.deepcopy(v)",
    "pickle": "v = pickle.loads(pickle.dumps(v))",
    "through_float": "v = torch.tensor((v.float().item(),), device=GPU).long()",
    "fill": "v = torch.zeros(1, device=GPU).fill_(v.double().item()).long()",
    "gathered": "dist.is_initialized() or dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    "\nw{n} = [torch.zeros_like(v)]; dist.all_gather(w{n}, v); v = w{n}[0]",
}
# From that tensor to a number.
EXITS = {
    "item": "v = v.item()",
    "int": "v = int(v)",
    "float": "v = v.float().item()",
    "floats": "v = v.double().tolist()[0]",
    "list": "(v,) = v.tolist()",
    "numpy": "v = v.cpu().numpy()[0]",
    "array": "v = np.asarray(v.cpu()).sum()",
    "early_view": "host = torch.zeros(1, dtype=torch.int64); view = host.numpy(); host.copy_(v); v = view[0]",
    "from_numpy": "view = np.zeros(1, np.int64); torch.from_numpy(view).add_(v.cpu()); v = view[0]",
    "numpy_out": "view = np.zeros(1, np.int64); np.maximum(view, v.cpu().numpy(), view); v = view[0]",
    "copyto": "view = np.zeros(1, np.int64); np.copyto(view, v.cpu().numpy()); v = view[0]",
    "raw_memory": "host = v.cpu(); v = ctypes.c_int64.from_address(host.data_ptr()).value",
    "formatted": "v = int(f'{{v[0]}}')",
    "repr": "v = int(repr(v.cpu()).partition('[')[2].partition(']')[0])",
    "split": "v = len(torch.tensor_split(torch.zeros(1000), v.cpu())[0])",
    "packed": "v = len(torch.nn.utils.rnn.pack_padded_sequence(torch.zeros(1000, 1), v.cpu() + 1).data) - 1",
    "sparse": "v = (torch.arange(1000, device=GPU) < v).to_sparse()._nnz()",
    "slice": "v = len(list(range(1000))[:v])",
    "unique": "v = len(np.unique(torch.minimum(torch.arange(1000, device=GPU), v).cpu().numpy())) - 1",
    "mapped": "v = list(map(torch.Tensor.item, v))[0]",
}
NUMBERS = {
    "alias": "d{n} = {{'a': {{}}}}\ninner{n} = d{n}['a']\ninner{n}['b'] = v\nv{n} = d{n}['a']['b']",
    "twin_lists": "a{n} = b{n} = []\na{n}.append(v)\nv{n} = b{n}[0]",
    "method": "box{n} = Box()\nbox{n}.{name}(v)\nv{n} = box{n}.later",
    "operator": "box{n} = Box()\nbox{n} << v\nv{n} = box{n}.kept",
    "setattr": "box{n} = Box()\nsetattr(box{n}, 'kept', v)\nv{n} = vars(box{n})['kept']",
    "shadowed_print": "box{n} = Box()\ndef show{n}(value, print=box{n}.write): print(value)\nshow{n}(v)\nv{n} = box{n}.kept",
    "parameter": "a{n} = []\nremember(v, a{n})\nv{n} = a{n}[0]",
    "returned": "v{n} = same(v)",
    "closure": "w{n} = v\ndef get{n}(): return w{n}\nv{n} = get{n}()",
    "generator": "def each{n}(value): yield value\nv{n} = next(each{n}(v))",
    "queue": "q{n} = queue.SimpleQueue()\nq{n}.put(v)\nv{n} = q{n}.get()",
    "str": "v{n} = float(str(v))",
    "percent": "v{n} = float('%f' % v)",
    "format": "v{n} = float('{{:.1f}}'.format(v))",
    "printed_to_buffer": "b{n} = io.StringIO()\nprint(v, file=b{n})\nv{n} = float(b{n}.getvalue())",
    "redirected": "b{n} = io.StringIO()\nwith contextlib.redirect_stdout(b{n}): print(v)\nv{n} = float(b{n}.getvalue())",
    "json": "v{n} = json.loads(json.dumps([v + 0.0]))[0]",
    "file": "with open(PATH + '{n}', 'w') as f{n}: print(v, file=f{n})\nv{n} = float(open(PATH + '{n}').read())",
    "csv": "with open(PATH + '{n}', 'w') as f{n}: csv.writer(f{n}).writerow([v])\nv{n} = float(open(PATH + '{n}').read())",
    "csv_in_buffer": "b{n} = io.StringIO()\ncsv.writer(b{n}).writerow([v])\nv{n} = float(b{n}.getvalue())",
    "path": "pathlib.Path(PATH + '{n}').write_text(str(v))\nv{n} = float(pathlib.Path(PATH + '{n}').read_text())",
    "saved_array": "np.save(PATH + '{n}.npy', v)\nv{n} = np.load(PATH + '{n}.npy').item()",
    "pickle": "v{n} = pickle.loads(pickle.dumps(v))",
    "struct": "v{n} = struct.unpack('d', struct.pack('d', v))[0]",
    "math": "v{n} = math.sqrt(v * v)",
    "numpy": "v{n} = np.mean([v, v])",
    "numpy_scalar": "v{n} = np.float64(1) * v",
    "key": "v{n} = {{float(i): i for i in range(1000)}}[v]",
    "sorted": "v{n} = sorted(range(1000), key=lambda i, v=v: abs(i - v))[0]",
    "dict_writer": "with open(PATH + '{n}', 'w') as f{n}: csv.DictWriter(f{n}, ['a']).writerow({{'a': v}})\nwith open(PATH + '{n}') as g{n}: v{n} = float(next(csv.reader(g{n}))[0])",
    "opened_before": "f{n} = open(PATH + '{n}', 'w')\nf{n}.write(f'{{v}}'); f{n}.close()\nv{n} = np.loadtxt(PATH + '{n}').item()",
    "json_file": "with open(PATH + '{n}', 'w') as f{n}: json.dump({{'a': float(v)}}, fp=f{n})\nwith open(PATH + '{n}') as g{n}: v{n} = json.load(g{n})['a']",
    "copied_file": "pathlib.Path(PATH + '{n}').write_text(str(v))\nshutil.copy(PATH + '{n}', PATH + '{n}b')\nv{n} = float(open(PATH + '{n}b').read())",
    "rewritten_file": "pathlib.Path(PATH + '{n}').write_text(str(v))\nt{n} = pathlib.Path(PATH + '{n}').read_text()\npathlib.Path(PATH + '{n}b').write_text(t{n})\nv{n} = float(open(PATH + '{n}b').read())",
    "renamed_file": "f{n} = open(PATH + '{n}', 'w')\nprint(v, file=f{n}); f{n}.close(); os.rename(PATH + '{n}', PATH + '{n}b')\nv{n} = float(open(PATH + '{n}b').read())",
    "flag_files": "for i{n} in range(1000):\n    if v > i{n}: pathlib.Path(f'{{PATH}}{n}.{{i{n}}}').touch()\nv{n} = sum(os.path.exists(f'{{PATH}}{n}.{{i}}') for i in range(1000))",
    "files_listed": "os.mkdir(PATH + '{n}')\nfor i{n} in range(1000):\n    if v > i{n}: open(f'{{PATH}}{n}/{{i{n}}}', 'w').close()\nv{n} = len(os.listdir(PATH + '{n}'))",
    "lines_counted": "with open(PATH + '{n}', 'w') as f{n}: f{n}.write('a\\n' * int(v))\nv{n} = 0\nfor _ in open(PATH + '{n}'): v{n} += 1",
    "checkpoint": "torch.save({{'a': float(v)}}, PATH + '{n}')\nv{n} = torch.load(PATH + '{n}')['a']",
    "template": "v{n} = float(string.Template('$a').substitute(a=v))",
    "looked_up": "t{n} = list(range(1000))\nv{n} = t{n}[int(v)]",
    "exception": "try: raise ValueError(v)\nexcept ValueError as error: v{n} = error.args[0]",
}


if importlib.util.find_spec("pandas") and importlib.util.find_spec("yaml"):
    LIBRARIES = "import pandas, yaml\n"
    NUMBERS |= {
        "table": "v{n} = pandas.DataFrame([{{'a': v}}]).a.max()",
        "table_file": "pandas.DataFrame({{'a': [v]}}).to_csv(PATH + '{n}')\nv{n} = pandas.read_csv(PATH + '{n}')['a'][0]",
        "yaml": "v{n} = yaml.safe_load(yaml.safe_dump(v if isinstance(v, float) and not isinstance(v, np.generic) else int(v)))",
    }
else:
    LIBRARIES = ""
# From the last number to the launch. With a lost value most of these launch nothing, so only their code shows that they can.
ENDS = {
    "call": "launch(int(v))",
    "branch": "if size := int(v): launch(size)",
    "loop": "for size in list(range(int(v) + 1))[1:][-1:]: launch(size)",
    "helper": "def finish(size): size and launch(size)\nfinish(len(range(int(v))))",
    "table": "ends = collections.defaultdict(lambda: functools.partial(launch), {0: print})\nsize = len(range(int(v)))\nends[size](size)",
    "method": "class End:\n    def __init__(self, size): self.size = size\n    def go(self): self.size and launch(self.size)\nEnd(len(range(int(v)))).go()",
    "handler": "try: assert not (size := len(range(int(v))))\nexcept AssertionError: launch(size)",
    "lazy": "sizes = []\nsteps = map(launch, filter(None, sizes))\nsizes.append(len(range(int(v))))\nprint(list(steps))",
}


def program(seed, number):
    """Returns the source, and the names of its steps. Every step comes first in some program, where it must hold alone."""
    rng = random.Random(f"{seed} {number}")
    source, way_out, first = (list(table)[number % len(table)] for table in (SOURCES, EXITS, NUMBERS))
    way_out = way_out if number < len(EXITS) else rng.choice(["item", "float", "floats", rng.choice(list(EXITS))])
    tensors = rng.sample(list(TENSORS), rng.randrange(3))
    numbers = [] if number < len(EXITS) else [first, *rng.sample(list(NUMBERS), rng.randrange(3))]
    lines = [f"x = torch.tensor({[rng.randrange(1, 200) for _ in range(4)]}, device=GPU)"]
    lines += ["v = torch.zeros(1, dtype=torch.int64, device=GPU)", SOURCES[source]]
    lines += [TENSORS[name].format(n=f"t{n}") for n, name in enumerate(tensors)]
    # Each number has a name of its own, or the launch would be one of the first one's uses.
    lines.append(_renamed(EXITS[way_out].format()))
    for n, name in enumerate(numbers, 1):
        step = NUMBERS[name].format(n=n, name=rng.choice(["write", "log", "info", "append"]))
        lines.append(_with_input(step, f"v{n - 1}"))
    end = rng.choice(list(ENDS))
    lines.append(_with_input(ENDS[end], f"v{len(numbers)}"))
    body = "\n".join(lines)
    if rng.random() < 0.5:
        body = "def main():\n" + "".join(f"    {line}\n" for line in body.splitlines()) + "main()"
    return f"{LIBRARIES * bool(re.search('pandas|yaml', body))}{HEAD}\n{body}\n", [
        source,
        *tensors,
        way_out,
        *numbers,
        end,
    ]


def _renamed(step):
    return re.sub(r"\bv(?= = |,\) = )", "v0", step)


def _with_input(step, name):
    return re.sub(r"\bv\b", name, step)


if __name__ == "__main__":
    json.dump([runpy.run_path(path, run_name="__main__")["launched"] for path in sys.argv[1:]], sys.stdout)
