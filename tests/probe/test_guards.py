"""A guard or a piece of bookkeeping costs nothing, and a branch that can lead to another kernel is still a read."""

import sys
import textwrap

import pytest
from support import Batch

pytestmark = pytest.mark.xdist_group("guards")

# The interpreter cannot run inline assembly, so any read of `loss` or `grads` leaves a gap.
HEAD = """
import copy, logging, math, types, numpy as np
@triton.jit
def opaque(out, SIZE: tl.constexpr = 1):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, 7;", "=r", [], tl.int32, True, 1))
def launch(size=1, dtype=torch.float32):
    opaque[(1,)](out := torch.zeros(1 << 14, device="cuda", dtype=dtype), size)
    return out
model, log = torch.nn.Linear(4, 4).cuda(), logging.getLogger()

grads = launch()
def forward():
    return (model(torch.ones(4, device="cuda")) * launch()[0]).sum()
loss = forward()
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"  # which takes seconds to import
FINITE = {
    "raising": "if torch.isnan(loss): raise RuntimeError(f'NaN {loss}')",
    "asserted": "assert torch.isfinite(grads).all() and not loss.isinf(), loss\nassert not (~grads.isfinite()).any()",
    "counted": "if (grads.isnan() | grads.isinf()).sum().item() > 0: sys.exit(1)",
    "floats": "value = loss.item()\nif math.isnan(value) or value != value or value == float('inf'): raise ValueError",
    "converted": "if not np.isfinite(float(loss)) or np.isnan(grads.cpu().numpy()).any(): raise ValueError",
    "skipping": """
        skipped, scale = 0, 1024.0
        for step in range(3):
            (loss := forward() * scale).backward()
            if not torch.isfinite(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)):
                log.warning("step %d", step); optimizer.zero_grad(); skipped += 1; scale /= 2
                if skipped > 10: raise RuntimeError
                continue
            optimizer.step()
            if step == 2: break
    """,
    "stepping_if_finite": """
        def has_nan(model): return any(torch.isnan(one.grad).any() for one in model.parameters())
        loss.backward()
        if not has_nan(model): optimizer.step(); forward()
        else: torch.save(model.state_dict(), __file__ + ".pt")
    """,
    "loss_scaling": """
        scaler = torch.amp.GradScaler()
        for _ in range(2):
            scaler.scale(forward()).backward(); scaler.step(optimizer); scaler.update()
        launch(int(scaler.get_scale()))
    """,
    "flag": """
        loss.backward(); found = False
        for one in model.parameters():
            if one.grad.isinf().any():
                found = True
                break
        if not found: forward()
    """,
    "repairing": """
        if loss != loss: loss = torch.zeros_like(loss)
        if grads.isinf().any():
            limit = torch.finfo(grads.dtype).max - 1000
            grads = torch.clamp(grads, min=-limit, max=limit)
        opaque[(1,)](grads)
    """,
    "caught_harmlessly": """
        def step():
            if forward().isnan(): raise FloatingPointError
        try: step()
        except Exception as error: print(error); torch.cuda.empty_cache()
    """,
}
BOOKKEEPING = {
    "best": """
        best, best_step, kept = math.inf, None, None
        for step in range(3):
            value = forward().item()
            if value < best:
                best, best_step, kept = value, step, copy.deepcopy(model.state_dict())
                os.makedirs(__file__ + ".d", exist_ok=True)
                torch.save({"model": model.state_dict(), "loss": value, "step": step}, __file__ + ".d/best.pt")
        print(f"best {best:.3f} at {best_step}")
    """,
    "best_is_loaded": """
        def save(): torch.save(model.state_dict(), __file__ + ".pt")
        best = 1.0
        if loss > best: best = loss.detach(); save()
        model.load_state_dict(torch.load(__file__ + ".pt")); forward()
    """,
    "best_state": """
        best, kept = 1e9, None
        if float(loss) < best:
            kept = {name: one.cpu().clone() for name, one in model.state_dict().items()}
        if kept is not None: model.load_state_dict(kept)
    """,
    "tracker": """
        class Tracker:
            lowest, since = math.inf, 0
            def update(self, value):
                if value < self.lowest: self.lowest, self.since = value, 0
                else: self.since += 1
        (tracker := Tracker()).update(loss.item())
        print(tracker.lowest, tracker.since)
    """,
    "clipping": """
        loss.backward()
        norm = torch.stack([one.grad.norm() for one in model.parameters()]).norm()
        if norm > 1.0:
            for one in model.parameters(): one.grad.mul_(1.0 / norm)
        scale = min(1.0, 1.0 / (norm.item() + 1e-6))
        model.weight.grad *= scale
        torch.nn.utils.clip_grad_value_(model.parameters(), 1.0); optimizer.step()
    """,
    "checkpointed": """
        with torch.autocast("cuda"):
            loss = torch.utils.checkpoint.checkpoint(forward, use_reentrant=False)
        loss.backward()
    """,
    "plateau": "torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).step(loss); forward()",
    "diverged": "if loss.item() > 1e4: raise RuntimeError\nif loss > 10: log.warning('high: %s', loss)",
}
READS = {
    "fallback": "if loss.isnan(): launch(2)",
    "fallback_in_a_helper": "def again(): return forward()\nif not math.isfinite(loss.item()): again()",
    "fallback_after_return": "def run():\n    if torch.isfinite(grads).all(): return grads\n    return launch(2)\nrun()",
    "fallback_in_a_handler": "def run(): assert loss.isfinite()\ntry: run()\nexcept AssertionError: launch(2)",
    "size_by_a_flag": "size = 1\nif loss.isnan(): size = 2\nlaunch(size)",
    "size_by_a_choice": "launch(2 if loss.isnan() else 1)",
    "size_by_a_count": "launch(1 + int(grads.isnan().sum()))",
    "size_by_a_mask": "opaque[(1,)](grads[~grads.isnan()])",
    "other_dtype": "if grads.isinf().any(): grads = grads.double()\nopaque[(1,)](grads)",
    "first_good_try": "for size in (1, 2):\n    if launch(size).isnan().any(): continue\n    break",
    "expects_infinity": "assert grads.isinf().any()\nlaunch(2)",
    "answer_returned": "def is_bad():\n    if loss.isnan(): return True\n    return False\nif is_bad(): launch(2)",
    "threshold": "if loss.item() > 3: launch(2)",
    "best_chooses": "best, size = 0.5, 1\nif loss < best: best, size = loss, 2\nlaunch(size)",
    "early_stop": "for size in (1, 2):\n    if launch(size)[0] < 0.1: break",
    "patience": "bad = 0\nfor size in (1, 2):\n    if launch(size)[0] > 1: bad += 1\n    if bad: break",
    "skipped_try": "for size in (1, 2):\n    if loss > 1: continue\n    chosen = size\nlaunch(chosen)",
    "attribute": "class Box: size = 1\nbox = Box()\nif loss > 1: box.size = 2\nlaunch(box.size)",
    "librarys_attribute": "box = types.SimpleNamespace(size=1)\nif loss > 1: box.size = 2\nlaunch(**vars(box))",
    "global_in_a_helper": "size = 1\ndef grow():\n    global size\n    size = 2\nif loss > 1: grow()\nlaunch(size)",
    "appended": "sizes = [1]\nif loss > 1: sizes.append(2)\nlaunch(len(sizes))",
    "exact_tensor": "size = torch.ones((), device='cuda')\nif loss > 1: size.add_(1)\nlaunch(int(size))",
    "environment": "if loss > 1: os.environ['SIZE'] = '2'\nlaunch(int(os.environ.get('SIZE', 1)))",
    "precision": "if loss > 1: torch.set_default_dtype(torch.float16)",
    "passed_as_a_key": "if loss > 1: max((1, 2), key=launch)",
    "set_or_none": "scale = 0.5 if loss > 1 else None\nif scale is not None: launch(2)",
    "weights_kept_or_not": "kept = None\nif loss > 1: kept = model.state_dict()\nif kept is not None: launch(2)",
    "module_cast": "if loss > 1:\n    for layer in [model]: layer.double()",
    "length_of_a_table": "active = {}\nif loss > 1: active[0] = 1\nif len(active): launch(2)",
    "attributes_as_a_whole": "class Box: pass\nbox = Box()\nif loss > 1: box.size = 2\nlaunch(**vars(box))",
    "until_finite": "for dtype in (torch.half, torch.float):\n    if launch(1, dtype).isfinite().all(): break",
    "short_circuit": "loss > 1 and launch(2)",
    "raised_and_caught": "try:\n    if loss > 1: raise ValueError\nexcept ValueError: size = 2\nelse: size = 1\nlaunch(size)",
    "number_in_a_checkpoint": "torch.save([int(loss)], __file__ + '.pt')\nlaunch(1 + torch.load(__file__ + '.pt')[0])",
}
EXPERTS = """
    @torch.library.custom_op("test::experts", mutates_args=())
    def experts(x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(x)
        for end in ends.tolist():
            out[:end] = {}
        return out
    experts.register_fake(lambda x, ends: torch.empty_like(x))
    experts(grads, grads[:2].long())
"""
BOOKKEEPING["operator_of_plain_torch"] = EXPERTS.format("x[:end] * 2")
READS["operator_that_launches"] = EXPERTS.format("launch(1 + end)[:end]")

# These are installed libraries. What is in `sneaky` launches, under names that loggers have too.
INSTALLED = {
    "sneaky.py": """
        import __main__, functools, logging
        def save(*_): __main__.launch(2)
        @functools.wraps(logging.info)
        def info(*_): save()
        class Hook:
            def log(self, *_): save()
            write = save_pretrained = state_dict = norm = get = skip = log
            def update(self, value): value > 1 and save()
            load_state_dict = update
    """,
    "csv_tools.py": "import sneaky\ndef write_rows(value): value > 1 and sneaky.save()",
    "tracker.py": """
        import json, pathlib, time
        class Run:
            def __init__(self, path): self.path, self.rows, self.steps = pathlib.Path(path), [], 0
            def log(self, row):
                self.steps += 1
                self.rows.append(row)
                with self.path.open("a") as file: file.write(json.dumps({"time": time.time(), **row}) + "\\n")
            def save(self, name): self.path.with_suffix(".best").write_text(name.strip())
    """,
    "wandb.py": "def log(row): exec('pass')\ndef traced(function): return lambda: function()",
    "tqdm.py": "def trange(count): return range(count)\ndef tqdm(items):\n    for item in items: yield item",
}
READS |= {
    "installed_save": "if loss > 1: sneaky.save()",
    "installed_method": "hook = sneaky.Hook()\nif loss.isnan(): hook.save_pretrained('out')",
    "disguised_as_logging": "sneaky.info(int(loss)) if loss > 1 else None",
    "each_logger": "hooks = [log, sneaky.Hook(), log]\nif loss > 1:\n    for hook in hooks: hook.log(1, 'high')",
    "stale_logger": "hooks = [sneaky.Hook(), log]\nfor hook in hooks: pass\nif loss > 1:\n    for hook in hooks: hook.log(1, '')",
    "logger_by_key": "hooks = {'a': sneaky.Hook()}\nif loss > 1: hooks['a'].write('high')",
    "logger_from_a_call": "hook = sneaky.Hook()\ndef find(): return hook\nif loss > 1: find().log()",
    "logger_in_a_new_list": "hook = sneaky.Hook()\ndef run():\n    all = []; all.append(hook); all[0].get()\nif loss > 1: run()",
    "named_like_a_tensors": "blocks = [sneaky.Hook()]\nif loss.isnan(): blocks[0].norm(grads)",
    "named_like_an_exit": "hooks = [sneaky.Hook()]\nif loss.isnan(): hooks[0].skip()",
    "named_like_csv": "import csv_tools\ncsv_tools.write_rows(int(loss))",
    "named_like_loading": "kept = 0\nif loss > 1: kept = 2\nsneaky.Hook().load_state_dict(kept)",
    "table_of_meters": "import collections\nmeters = collections.defaultdict(sneaky.Hook)\nmeters['a'].update(int(loss))",
    "progress_bar_counts": "import tqdm\nfor _ in tqdm.trange(loss.long()): launch(2)",
    "progress_bar_passes_on": "import tqdm\ndef size(x): return int(x)\nfor n in tqdm.tqdm(map(size, [loss])): launch(n + 1)",
    "logger_passes_on": "import wandb\n@wandb.traced\ndef size(): return int(loss)\nlaunch(1 + size())",
    "chosen_object": "hook = sneaky.Hook()\nchosen = hook if loss > 1 else {}\nchosen.get(1)",
    "logger_as_an_argument": "hooks = [sneaky.Hook()]\ndef say(hook): hook.log()\nif loss > 1: say(hooks[0])",
    "logger_switched_on": "hooks, hook = [sneaky.Hook()], None\nif loss > 1: hook = hooks[0]; hook.log()",
    "kernel_run": "if loss > 1: opaque.run(grads, 2, grid=(1,), warmup=False)",
    "csv_into_a_buffer": "import csv, io\nrows = csv.writer(text := io.StringIO())\nrows.writerow([int(loss)])\nlaunch(1 + int(text.getvalue()))",
    "none_if_not_finite": """
        def attempt():
            if (out := launch()).isnan().any(): return None
            return out
        out = attempt()
        if out is None: launch(2)
    """,
    "status_if_not_finite": """
        def attempt():
            if not math.isfinite(loss.item()): return None, False
            return loss, True
        def step(): return attempt()
        out, is_good = step()
        if not is_good: launch(2)
    """,
    "set_if_finite": "is_good = False\nif loss.isfinite(): is_good = True\nif not is_good: launch(2)",
    "set_unless_skipped": "kept = None\nfor _ in range(2):\n    if loss.isnan(): continue\n    kept = loss\nif kept is None: launch(2)",
    "scale_chooses": "scale = 8.0\nif loss.isnan(): scale /= 2\nif scale < 8: launch(2)",
    "failed_factorization": "try: torch.linalg.cholesky(grads[:4].view(2, 2))\nexcept RuntimeError: launch(2)",
    "outside_the_domain": "def root(x): return math.sqrt(x)\ntry: root(loss.item())\nexcept ValueError: launch(2)",
    "divided_in_a_helper": "def share(x): return 1 / x\ntry: share(loss.item())\nexcept ZeroDivisionError: launch(2)",
    "printed_by_a_child": """
        import subprocess
        if sys.argv[1:]: print(int(loss))
        else: launch(1 + int(subprocess.check_output([sys.executable, __file__, "child"])))
    """,
    "log_read_back": "log.addHandler(logging.FileHandler(path := __file__ + '.log'))\nlog.error('%d', loss)\nlaunch(1 + int(open(path).read()))",
    "log_in_a_buffer": "import io\nlog.addHandler(logging.StreamHandler(text := io.StringIO()))\nlog.error('%d', loss)\nlaunch(1 + int(text.getvalue()))",
    "output_kept": """
        class Tee:
            text = ""
            def write(self, text): self.text += text
            def flush(self): pass
        sys.stdout = tee = Tee()
        print(int(loss))
        launch(1 + int(tee.text))
    """,
    "safetensors_read_back": """
        from safetensors.torch import load_file, save_file
        save_file({"grads": grads}, path := __file__ + ".safetensors")
        if load_file(path)["grads"].any(): launch(2)
    """,
    "stored_float_in_numpy": "box = types.SimpleNamespace(v=[loss.item()])\nif np.mean(vars(box)['v']) > 1: launch(2)",
    "stored_float_in_an_array": "box = types.SimpleNamespace(v=[loss.item()])\nif np.array(vars(box)['v'], np.float32)[0] > 1: launch(2)",
    "stored_float_in_a_sum": "box = types.SimpleNamespace(v=[loss.item()])\nif sum(vars(box)['v']) > 1: launch(2)",
    "stored_float_in_statistics": "import statistics\nbox = types.SimpleNamespace(v=[loss.item()])\nif statistics.mean(vars(box)['v']) + statistics.fmean(vars(box)['v']) > 1: launch(2)",
    "stored_float_formatted_elsewhere": "import rounding\nclass Box: pass\nbox = Box(); box.loss = loss.item()\nif rounding.rounded(box) > 1: launch(2)",
}
BOOKKEEPING |= {
    "installed_tracker": """
        import tracker, wandb
        run = tracker.Run(__file__ + ".jsonl")
        run.log({"loss": loss.item()}); wandb.log({"loss": int(loss)})
        if loss < 1: run.log({"best": 1}); run.save("best"); wandb.log({"best": loss})
    """,
    "records": """
        import csv, json, pathlib
        folder, logs, batch = pathlib.Path(__file__).parent, [log, logging.getLogger("other")], {"x": grads}
        table = csv.DictWriter(open(__file__ + ".csv", "w"), ["best"])
        def keep():
            import shutil
            with (folder / "best.csv").open("w") as file:
                rows = csv.writer(file)
                rows.writerow(["best"]); file.write("\\n"); file.flush()
            (folder / "best.json").write_text(json.dumps({key: one.shape for key, one in batch.items()}))
            inner = model.module if hasattr(model, "module") else model
            torch.save({name: one.detach().cpu() for name, one in inner.state_dict().items()}, folder / "best.pt")
            shutil.copy(folder / "best.pt", folder / "last.pt")
        if loss < 1:
            keep(); table.writerow({"best": batch["x"].numel()})
            for one in logs: one.info("best")
    """,
    "child_is_echoed": """
        import subprocess
        if sys.argv[1:]: print(int(loss))
        else:
            done = subprocess.run([sys.executable, __file__, "child"], capture_output=True)
            if done.returncode: sys.exit(1)
            print(done.stdout.decode())
    """,
    "output_copied_by_line": """
        class Lines:
            rest = ""
            def write(self, text): self.rest += text
            def flush(self): sys.__stdout__.write(self.rest)
        sys.stdout = Lines(); print(int(loss))
    """,
    "weights_saved_and_loaded": """
        from safetensors.torch import load_file, save_file
        save_file({"grads": grads}, path := __file__ + ".safetensors")
        opaque[(1,)](load_file(path, device="cuda")["grads"])
    """,
    "loggers_given_or_off": """
        writer, logs = None, {"main": log}
        def say(logger, tensors): logger.info([one.norm() for one in tensors])
        if loss < 1:
            if writer: writer.add_scalar("best", 1)
            for one in logs.values(): say(one, getattr(model, "module", model).parameters())
    """,
    "tracker_that_saves": """
        class Best:
            lowest, is_new = 9.0, False
            def update(self, value):
                self.is_new = False
                if value < self.lowest: self.lowest, self.is_new = value, True
            def save(self): torch.save(model.state_dict(), __file__ + ".pt")
            def finish(self):
                if self.is_new: self.save()
        def train(best, logger):
            best.update(loss.item()); best.finish()
            if best.is_new: logger.info("best")
        train(Best(), log)
    """,
    "perplexity": "try: perplexity = math.exp(loss.item())\nexcept OverflowError: perplexity = math.inf\nprint(perplexity)",
    "objects_that_refuse_questions": """
        class Settings(dict):
            __getattr__ = dict.__getitem__
            def __call__(self, *_): pass
        class Anything:
            def __getattr__(self, _): return self
            def __call__(self, *_): pass
        Settings()(loss.item()); (settings := Settings())(loss.item()); (anything := Anything()).log(loss.item())
    """,
    "in_threads": """
        import concurrent.futures
        def work(_): return loss.item()
        with concurrent.futures.ThreadPoolExecutor(8) as pool: list(pool.map(work, range(8)))
    """,
}
FINITE |= {
    "step_gives_none": """
        def step():
            if (loss := forward()).isnan(): return None
            return loss
        last = None
        for _ in range(2):
            if (loss := step()) is None: continue
            loss.backward(); forward()
            if not loss.isfinite(): continue
            last = loss
        if last is not None: forward()
    """,
    "dumping": """
        batch = {"x": grads, "names": ["a"]}
        if loss.isnan():
            for name, layer in model.named_modules(): print(name.upper(), layer.weight.abs().max().item())
            for group in optimizer.param_groups: print([one.grad.norm() for one in group["params"]])
            print(batch["x"].float().std(), batch.get("x").min())
            raise RuntimeError
    """,
}
READS["long_expression"] = "print(int(loss)" + " + 1" * 1200 + ")"
LIBRARIES = "sys.path.insert(0, os.path.dirname(__file__) + '/site-packages')\nimport sneaky\n"


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    (folder / "site-packages").mkdir()
    for name, text in INSTALLED.items():
        (folder / "site-packages" / name).write_text(textwrap.dedent(text))
    (folder / "rounding.py").write_text("def rounded(box): return float('%.2f' % box.loss)")
    harmless = {name: textwrap.dedent(body) + "\nlaunch()" for name, body in {**FINITE, **BOOKKEEPING}.items()}
    bodies = {
        name: LIBRARIES + HEAD + OPTIMIZER * ("optimizer" in body) + textwrap.dedent(body)
        for name, body in {**harmless, **READS}.items()
    }
    return Batch(folder, bodies, thoroughness="capture")


def codes(notices):
    return [notice.code for notice in notices]


def skip_a_limit_of_this_python(name):
    """docs/virtual-gpu.md has both. Each gives a gap, and never a pass."""
    in_one_line = ("converted", "stepping_if_finite", "clipping", "installed_tracker", "output_copied_by_line")
    if name in in_one_line and sys.version_info < (3, 11):
        pytest.skip("this Python cannot tell the reads of one line apart")
    if name == "best_is_loaded" and sys.version_info >= (3, 13):
        pytest.skip("this Python compares and tests in one instruction")


@pytest.mark.parametrize("name", FINITE)
def test_a_guard_passes_and_the_report_says_so_once(batch, name):
    skip_a_limit_of_this_python(name)
    assert batch[name].gaps == (), batch.output[name]
    assert codes(batch[name].warnings) == ["assumed-finite"]


@pytest.mark.parametrize("name", BOOKKEEPING)
def test_bookkeeping_reads_nothing(batch, name):
    skip_a_limit_of_this_python(name)
    assert batch[name].gaps == (), batch.output[name]


@pytest.mark.parametrize("name", READS)
def test_a_branch_that_can_lead_to_another_kernel_is_a_read(batch, name):
    assert "uncomputed-value" in codes(batch[name].gaps), batch.output[name]
