"""A program starts again only for a value that can decide a launch, and that the next start can compute."""

import importlib.util
import textwrap

import pytest
from support import COMMAND, Batch, cli, write_script

pytestmark = pytest.mark.xdist_group("one_start")

HEAD = """
@triton.jit
def opaque(out):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, 7;", "=r", [], tl.int32, True, 1))
@triton.jit
def count(out, TURNS: tl.constexpr = 1):
    for _ in range(TURNS):
        tl.store(out, tl.load(out) + 1)
n = torch.zeros(1, device="cuda")
"""
READ = "\nif n.item(): copied(n, 32)"
# Each has the words of its gap.
BEYOND_THE_CPU = {
    "inline_assembly": ("opaque[(1,)](n)", "inline_asm"),
    "behind_another_kernel": ("opaque[(1,)](n); n = copied(n)", "from opaque"),
    "large_grid": ("count[(1 << 24,)](n)", "more than 20 s"),
    "long_programs": ("count[(400,)](n, 2000)", "more than 20 s"),
    "many_launches": ("for _ in range(400): count[(1,)](n)", "launches behind it take more than 30 s"),
    "large_output": ("count[(1,)](n := torch.zeros(1 << 27, device='cuda')); n = n[0]", "output is too large"),
    "many_operators": (
        "x = torch.ones(2048, 2048, device='cuda')\nfor _ in range(200): x = x @ x\nn = x[0, 0]",
        "within the time limit",
    ),
    "much_memory": (
        "held = [torch.ones(1 << 26, device='cuda') for _ in range(20)]\nn = held[0][0]",
        "more than 4 GiB",
    ),
}
WITHIN_REACH = {
    "small": "count[(4,)](n)",
    "beside_what_is_not": "opaque[(1,)](n.clone()); count[(1,)](n)",
    "zeros_mislead": """
        @triton.jit
        def back(out, offset):
            tl.device_assert(tl.load(offset) > 0)
            tl.store(out + tl.load(offset) - 1, 1)
        back[(1,)](n, torch.ones(1, dtype=torch.int32, device="cuda"))
    """,
}
IN_A_LIBRARY = """
sys.path.insert(0, os.path.dirname(__file__) + '/site-packages')
import decoding
opaque[(1,)](n)
decoding.generate(n, copied)
"""
ROUTER = """
sys.path.insert(0, os.path.dirname(__file__) + '/site-packages')
import routing
if routing.size(count, n.int()) == 3: copied(n)
"""


@pytest.fixture(scope="module")
def forecasts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecasts")
    (folder / "site-packages").mkdir()
    (folder / "site-packages/decoding.py").write_text("def generate(n, step):\n    if n.item(): step(n)")
    (folder / "site-packages/routing.py").write_text("def size(count, n):\n    count[(3,)](n)\n    return n.item()")
    bodies = {**{name: body for name, (body, _) in BEYOND_THE_CPU.items()}, **WITHIN_REACH}
    bodies = {name: HEAD + textwrap.dedent(body) + READ for name, body in bodies.items()}
    return Batch(
        folder, {**bodies, "library": HEAD + IN_A_LIBRARY, "router": HEAD + ROUTER}, thoroughness="capture", timeout=30
    )


@pytest.mark.parametrize("name", BEYOND_THE_CPU)
def test_a_value_that_cannot_be_computed_is_a_gap_at_once(forecasts, name):
    (gap,) = forecasts[name].gaps
    assert gap.code == "uncomputed-value"
    assert BEYOND_THE_CPU[name][1] in gap.message
    assert ("smaller inputs" in gap.advice) == ("opaque" not in gap.message)
    assert not forecasts.starts_again(name)


@pytest.mark.parametrize("name", WITHIN_REACH)
def test_one_that_can_is_computed(forecasts, name):
    assert forecasts[name].gaps == ()
    assert forecasts.starts_again(name)
    assert forecasts[name].launches[-1].kernel == "copy"


def test_a_librarys_small_counts_are_computed_in_the_first_start(forecasts):
    assert (forecasts["router"].gaps, forecasts["router"].launches[-1].kernel) == ((), "copy")
    assert not any("routing.py" in note or "router_script" in note for note in forecasts.notes)


def test_nobody_is_told_to_edit_an_installed_library(forecasts):
    (gap,) = forecasts["library"].gaps
    assert "constant" not in gap.advice
    assert "switch off what decoding needs the value for" in gap.advice


# `n` is a made-up count, and `loss` a made-up float. A read of either that counts is a gap.
RECORDS = """
import collections, csv, json, logging, pathlib, pickle, string, subprocess, threading, numpy as np
def launch(size=1): opaque[(1,)](out := torch.zeros(size, device="cuda")); return out
loss = launch()[0]
n, path, model = loss.long(), pathlib.Path(__file__ + ".out"), torch.nn.Linear(2, 2).cuda()
"""
# Each writes `row` or its `x` to `path`.
WRITERS = {
    "csv": "with open(path, 'a', newline='') as f: csv.writer(f).writerow([1, x])",
    "csv_by_name": "with path.open('w') as f:\n    table = csv.DictWriter(f, ['x'])\n    table.writeheader(); table.writerows([row])",
    "csv_kept_open": "table = csv.DictWriter(early, ['x']); table.writerow(row); early.flush()",
    "json": "with open(path, 'w') as f: json.dump(row, fp=f, indent=1)",
    "json_text": "path.write_text(json.dumps({'rows': [row]}))",
    "formats": "with open(path, 'w') as f: f.write(f'{x:.2f} {x!r} ' + '%s %5.1f' % (x, x) + '{x:>9}'.format(**row) + str(row))",
    "template": "path.write_text(string.Template('$x').substitute(row))",
    "lines": "with open(path, 'w') as f: f.writelines(f'{key}\\t{value}\\n' for key, value in row.items())",
    "pickle": "with open(path, 'wb') as f: pickle.dump(row, f)",
    "numpy": "np.savetxt(path, np.array([x]))",
    "renamed": "with open(f'{path}.new', 'w') as f: print(x, file=f)\nos.replace(f'{path}.new', path)",
    "yaml": "with open(path, 'w') as f: yaml.safe_dump(row, f)",
    "yaml_text": "path.write_text(yaml.dump(row))",
    "pandas": "pandas.DataFrame([row]).to_csv(path, index=False)",
    "pandas_later": "table = pandas.DataFrame([row]).round(2)\nprint(table.describe())\ntable.set_index('x').to_json(path)",
}
NUMBERS = {"float": "loss.item()", "int": "n.item()"}
WRITTEN = {
    f"{name}_{kind}": f"early = open(path, 'w')\nx = {number}\nrow = {{'x': x}}\n{writer}\n"
    for name, writer in WRITERS.items()
    for kind, number in NUMBERS.items()
}
BEST = "if loss < 1: torch.save({'model': model.state_dict(), 'step': 3, 'loss': loss.item()}, path)\n"
FILED = "path.write_text(json.dumps([n.item()]))\n"
GOES_ON = {
    "other_file_is_read": f"(other := path.with_suffix('.in')).write_text('2')\n{FILED}launch(int(other.read_text()))",
    "read_back_and_shown": FILED + "with open(path) as f: rows = json.load(f)\nfor row in rows: print(row)",
    "read_back_and_extended": FILED
    + "rows = json.loads(path.read_text())\nrows.append(1)\npath.write_text(json.dumps(rows))",
    "best_is_loaded": BEST
    + "best = torch.load(path)\nmodel.load_state_dict(best['model'])\nprint(best['step'], best.get('loss'))",
    "best_replaces_the_last": """
        best, kept = 9.0, None
        for step in range(2):
            if (value := launch().item()) < best:
                if kept: os.remove(kept)
                best, kept = value, f"{path}.{step}"
                torch.save(model.state_dict(), kept)
        model.load_state_dict(torch.load(kept))
    """,
    "best_few": """
        kept = []
        for step in range(3):
            torch.save(model.state_dict(), name := f"{path}.{step}")
            kept.append((launch().item(), name))
            kept.sort()
            if len(kept) > 2: os.remove(kept.pop()[1])
        model.load_state_dict(torch.load(kept[0][1]))
    """,
    "columns_from_the_row": "row = {'n': n.item()}\nwith open(path, 'w') as f: csv.DictWriter(f, list(row)).writerow(row)",
    "best_row": "table = pandas.DataFrame({'n': [n.item()]})\ntable['twice'] = 2 * table.n\nprint(table.loc[table.n.idxmax()])",
    "row_is_added": "table = pandas.DataFrame(columns=['a', 'b'])\ntable.loc[len(table)] = [loss.item(), n.item()]\ntable.to_csv(path)",
    "column_is_added": "table = pandas.DataFrame()\ntable['loss'] = [loss.item()]\ntable.to_csv(path)",
    "formatted_by_type": """
        def on_log(logs):
            _ = logs.pop("flops", None)
            logs = {key: (f"{value:.4g}" if isinstance(value, float) else value) for key, value in logs.items()}
            print(logs)
        on_log({"loss": loss.item()})
    """,
    "labels": "names = ['cat', 'dog']\nprint(names[n.item()], [names[one] for one in np.argmax(launch(2)[None].cpu().numpy(), 1)])",
}
# No launch can follow these, although their values choose and size things.
AT_THE_END = {
    "asserted": "assert torch.allclose(launch(), torch.ones(1, device='cuda')), 'wrong'",
    "exit_status": "sys.exit(0 if loss > 1 else 3)",
    "sized": "print(torch.zeros(int(n)).shape, n.nonzero())",
    "counted": "print(collections.Counter(range(int(n))).most_common(2))",
    "read_back": FILED + "for _ in range(json.loads(path.read_text())[0]): print('again')",
    "in_functions": """
        def save(net, count): torch.save(net.state_dict(), f"{path}.{count}")
        def report(count):
            for step in range(count): print(step)
        @torch.no_grad()
        def evaluate():
            try: report(int(launch().sum()))
            finally: print("done")
        def main():
            launch(2)
            evaluate()
            save(model, 1)
        if __name__ == "__main__":
            main()
    """,
    "beside_the_model": """
        import dataclasses
        @dataclasses.dataclass
        class Scores:
            values: list
            def best(self): return max(self.values, default=0)
        class Run:
            net, step, scores = model, launch, Scores([1])
            def tell(self): print(self.scores.best(), self.scores)
        run = Run()
        while len(run.scores.values) < int(n): run.scores.values.append(0)
        run.tell()
    """,
}
STOPS = ("asserted", "exit_status")
# With the made-up zero no launch follows, and with another value one would.
SIZE = "sizes = list(range(int(n)))\n"
COULD_LAUNCH = {
    "in_a_loop": SIZE + "for size in sizes: launch(size)",
    "in_a_helper": "def each(sizes):\n    for size in sizes: launch(size)\n" + SIZE + "each(sizes)",
    "in_the_caller": "def count(): return len(range(int(n)))\nif count(): launch(2)",
    "in_the_next_turn": "for size in (1, 2):\n    launch(size)\n    if not range(int(n)): break",
    "in_the_next_item": "all([range(int(launch(size))) for size in (1,)])",
    "in_a_handler": "def check(): assert not range(int(n))\ntry: check()\nexcept AssertionError: launch(2)",
    "on_leaving": "import contextlib\n@contextlib.contextmanager\ndef then():\n    yield\n    if sizes: launch(2)\nwith then(): "
    + SIZE,
    "from_a_table": "steps = {1: launch}\n" + SIZE + "steps.get(len(sizes), print)(2)",
    "by_a_partial": "import functools\nstep = functools.partial(launch, 2)\n" + SIZE + "sizes and step()",
    "by_a_default": "def step(run=launch): run(2)\n" + SIZE + "sizes and step()",
    "by_a_class": "class Step:\n    table = {0: launch}\n    def __init__(self): self.table[0](2)\n"
    + SIZE
    + "sizes and Step()",
    "by_a_field": "import dataclasses as dc\n@dc.dataclass\nclass Step: out: object = dc.field(default_factory=launch)\n"
    + SIZE
    + "sizes and Step()",
    "by_a_property": "class Run: out = property(lambda _: launch(2))\nrun = Run()\n"
    + SIZE
    + "if sizes: print(run.out)",
    "by_an_item": "class Run: __getitem__ = lambda *_: launch(2)\nrun = Run()\n" + SIZE + "if sizes: print(run[0])",
    "from_a_queue": "steps = [lambda count: count and launch(2)]\nsteps.pop()(len(range(int(n))))",
    "array_of_the_best": "torch.save([np.array([n.item()])], path)\nif torch.load(path, weights_only=False)[0]: launch(2)",
    "open_reader": "path.touch(); reader = open(path)\npath.write_text(json.dumps(n.item()))\nif json.load(reader): launch(2)",
    "reader_of_a_library": "import runpy\npath.touch(); reader = runpy.run_path(path.parent / 'site-packages/tail.py')['follow'](path)\n"
    + "path.write_text(json.dumps(n.item()))\nif json.load(reader): launch(2)",
    "rewound": "with open(path, 'w+') as f:\n    json.dump(n.item(), f); f.seek(0)\n    if json.load(f): launch(2)",
    "linked_file": FILED + "os.symlink(path.name, new := f'{path}.latest')\nif json.load(open(new))[0]: launch(2)",
    "renamed_folder": "os.mkdir(old := f'{path}.new')\nwith open(f'{old}/n', 'w') as f: json.dump(n.item(), f)\n"
    + "os.rename(old, path)\nif json.load(open(path / 'n')): launch(2)",
    "by_a_generator": "steps = (launch(2) for _ in range(2))\n" + SIZE + "list(zip(sizes, steps))",
    "by_a_lazy_map": "list(map(launch, filter(None, map(int, [n]))))",
    "by_a_hook": "model.register_forward_hook(lambda *_: launch(2))\n" + SIZE + "sizes and model(loss.repeat(2))",
    "by_backward": "out = model(loss.repeat(2)).sum(); out.register_hook(lambda _: launch(2)[0])\n"
    + SIZE
    + "sizes and out.backward()",
    "by_an_operator": "@torch.library.custom_op('test::step', mutates_args=())\ndef step(x: torch.Tensor) -> torch.Tensor: return launch(2)\n"
    + SIZE
    + "sizes and torch.ops.test.step(loss)",
    "by_a_pickle": "path.write_bytes(pickle.dumps(launch))\n" + SIZE + "sizes and pickle.loads(path.read_bytes())(2)",
    "by_name": SIZE + "sizes and globals()['launch'](2)",
    "by_an_import": SIZE + "if sizes: import launching",
    "by_a_child": SIZE + "sizes and subprocess.run([sys.executable, 'launching.py'])",
    "at_exit": "import atexit\natexit.register(lambda: sizes and launch(2))\n" + SIZE,
    "in_a_thread": "sizes = []\nthreading.Timer(1, lambda: sizes and launch(2)).start()\n" + SIZE,
    "in_the_parent": "if sys.argv[1:]: sys.exit(len(range(int(n))))\nif subprocess.run([sys.executable, __file__, 'child']).returncode: launch(2)",
    "after_all": "def each():\n    try: yield\n    finally: launch(1 + len(sizes))\nsys.held = each(); next(sys.held)\n"
    + SIZE,
    "file_from_before": "path.write_text('')\nif loss > 1: path.write_text('x')\nif path.read_text(): launch(2)",
    "number_of_the_best": BEST + "best = torch.load(path)\nif best['loss'] > 1: launch(2)",
    "best_few_choose": "kept = [(1.0, 1)]\nkept.append((loss.item(), 2))\nkept.sort()\nlaunch(kept[0][1])",
    "heap_chooses": "import heapq\nkept = [(1.0, 1)]\nheapq.heappush(kept, (loss.item(), 2))\nlaunch(kept[0][1])",
    "chosen_checkpoint": "torch.save(n.new_ones(1), f'{path}0')\nif torch.load(f'{path}{n.item()}').item(): launch(2)",
    "chosen_copy": "import shutil\nopen(f'{path}0', 'w').close()\nshutil.copy(f'{path}{n.item()}', path)\nif path.read_text(): launch(2)",
    "best_row_chooses": "table = pandas.DataFrame({'size': [1, 2]})\nlaunch(int(table.loc[n.item()]['size']))",
    "added_row_chooses": "table = pandas.DataFrame(columns=['a'])\ntable.loc[0] = [loss.item()]\nif table.a.max() > 1: launch(2)",
    "added_column_chooses": "table = pandas.DataFrame()\ntable['a'] = [loss.item()]\nif table.a.max() > 1: launch(2)",
    "inserted_column_chooses": "table = pandas.DataFrame()\ntable.insert(0, 'a', [loss.item()])\nif table.a[0]: launch(2)",
    "renamed_twice": "open(old := f'{path}.0', 'w').close(); os.replace(old, path)\nwith open(old := f'{path}.1', 'w') as f: print(n.item(), file=f)\n"
    + "os.replace(old, path)\nif '7' in path.read_text(): launch(2)",
    "type_chooses": "size = 1 if loss > 1 else 1.5\nif isinstance(size, int): launch(2)",
    "keys_are_counted": "launch(len({key: 1 for key in (0, n.item())}))",
    "turns_of_a_loop": FILED + "size = 1\nfor _ in json.loads(path.read_text()): size += 1\nlaunch(size)",
    "label_chooses": "sizes = [1, 2]\nlaunch(sizes[n.item()])",
    "pandas_in_memory": "import pandas\nbox = collections.UserDict(rows=[loss.item()])\nif pandas.DataFrame(box.data).rows.max() > 1: launch(2)",
    "pandas_into_a_buffer": "import io, pandas\ntext = io.StringIO()\npandas.DataFrame([n.item()]).to_csv(text)\nif '7' in text.getvalue(): launch(2)",
}
HARMLESS = {name: textwrap.dedent(body) + "\nlaunch()" for name, body in {**WRITTEN, **GOES_ON}.items()} | AT_THE_END
READ_BACK = {f"{name}_read": body + "if b'7' in path.read_bytes(): launch(2)" for name, body in WRITTEN.items()}
COUNTS = READ_BACK | COULD_LAUNCH


def imports_of(body):
    return "".join(f"import {name}\n" for name in ("pandas", "yaml") if name in body)


def is_missing(body):
    return any(name in body and not importlib.util.find_spec(name) for name in ("pandas", "yaml"))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    bodies = {name: HEAD + RECORDS + textwrap.dedent(body) for name, body in (HARMLESS | COUNTS).items()}
    bodies = {name: imports_of(body) + body for name, body in bodies.items() if not is_missing(body)}
    folder = tmp_path_factory.mktemp("records")
    (folder / "site-packages").mkdir()
    (folder / "site-packages/tail.py").write_text(
        "import os\ndef follow(path): return os.fdopen(os.open(path, os.O_RDONLY))"
    )
    return Batch(folder, bodies, thoroughness="capture")


@pytest.mark.parametrize("name", HARMLESS)
def test_a_value_that_no_launch_can_depend_on_is_no_read(records, name):
    if is_missing(HARMLESS[name]):
        pytest.skip("its library is not installed")
    assert records[name].gaps == (), records.output[name]
    assert [warning.code for warning in records[name].warnings] == ["unchecked-result"] * (name in STOPS)


@pytest.mark.parametrize("name", COUNTS)
def test_a_value_counts_if_any_way_leads_to_a_launch(records, name):
    if is_missing(COUNTS[name]):
        pytest.skip("its library is not installed")
    assert {gap.code for gap in records[name].gaps} == {"uncomputed-value"}, records.output[name]


def test_a_real_file_keeps_its_made_up_values_for_the_next_start(tmp_path):
    body = f"""{HEAD}{RECORDS}
if path.exists() and path.read_text() != '[0]': launch(2)
{FILED}count[(1,)](other := torch.zeros(1, device='cuda'))
if other: launch()"""
    kept = Batch(tmp_path, {"kept": body}, thoroughness="capture", allow_write=(str(tmp_path),))
    (gap,) = kept["kept"].gaps
    assert "an earlier start has left made-up values" in gap.message


def test_a_commands_exit_status_may_be_made_up_after_its_last_launch(tmp_path):
    script = write_script(tmp_path, HEAD + "opaque[(1,)](n)\nsys.exit(0 if n.item() else 4)")
    done = cli("check", "-d", "t4", "--quick", "--", COMMAND[0], script)
    assert done.code == 0, done.out
