"""A made-up value that decides which files exist is read when the program asks about them."""

import textwrap

import pytest
from support import Batch

pytestmark = pytest.mark.xdist_group("chosen_files")

# The interpreter cannot run inline assembly, so a read of `loss` or `n` that counts is a gap. Both are made up as 0.
HEAD = """
import glob, pathlib, pickle, shutil
from os.path import isfile
@triton.jit
def opaque(out):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, 7;", "=r", [], tl.int32, True, 1))
def launch(size=1): opaque[(1,)](out := torch.zeros(size, device="cuda")); return out
loss, model = launch()[0], torch.nn.Linear(2, 2).cuda()
(folder := pathlib.Path(__file__ + ".out")).mkdir()
n, path = loss.long(), folder / "flag"
"""
BEST = "if loss < 1: torch.save(model.state_dict(), path)\n"
COUNTS = {
    "missing": "if loss > 1: path.write_text('x')\nif not path.exists(): launch(2)",
    "touched": "if n.item() > 1: path.touch()\nif os.path.exists(path): launch(2)",
    "one_of_two": "if loss > 1: path.touch()\nelse: (folder / 'other').touch()\nif path.is_file(): launch(2)",
    "folder": "if n.item(): os.mkdir(path)\nif os.path.isdir(path): launch(2)",
    "removed": "path.touch()\nif loss < 1: os.remove(path)\nif isfile(path): launch(2)",
    "not_removed": "path.touch()\nif n.item(): path.unlink()\nif not isfile(path): launch(2)",
    "renamed": "(old := folder / 'old').touch()\nif loss < 1: old.rename(path)\nif not path.exists(): launch(2)",
    "sets_a_size": "if loss < 1: path.touch()\nsize = 1\nif path.exists(): size = 2\nlaunch(size)",
    "beside_a_checkpoint": "torch.save(model.state_dict(), folder / 'last.pt')\nif loss < 1: path.touch()\n"
    + "size = 1\nif path.exists(): size = 2\nlaunch(size)",
    "copy_is_read": "path.write_text(str(n.item()))\nshutil.copytree(folder, copy := f'{folder}2')\n"
    + "if int(open(f'{copy}/flag').read()): launch(2)",
    "counted": BEST + "launch(len(os.listdir(folder)))",
    "none_is_found": "if n.item(): path.touch()\nfor _ in glob.glob(f'{folder}/*'): launch(2)",
    "listed_lazily": BEST + "if not any(folder.iterdir()): launch(2)",
    "size_of_the_file": "path.touch()\nif loss < 1: path.write_text('x')\nif not path.stat().st_size: launch(2)",
    "could_not_be_opened": "if loss < 1: path.touch()\ntry: print(path.read_text())\nexcept FileNotFoundError: launch(2)",
    "could_be_opened": "if n.item(): path.touch()\ntry: open(path).close(); launch(2)\nexcept OSError: pass",
    "without_a_checkpoint": BEST + "if path.exists(): print('saved')\nelse: launch(2)",
    "folder_is_removed": "path.touch()\nif loss < 1: shutil.rmtree(folder)\nif path.exists(): launch(2)",
    "from_before": "if n.item(): os.remove(__file__)\nif not isfile(__file__): launch(2)",
    "named_by_its_step": "for step in range(2):\n    if n.item(): open(f'{folder}/at_{step}.txt', 'w').close()\n"
    + "if (folder / 'at_0.txt').exists(): launch(2)",
    "named_by_a_helper": "def mark(name): pathlib.Path(folder, name).touch()\nif n.item(): mark('flag')\n"
    + "if path.exists(): launch(2)",
    "named_at_run_time": "if n.item(): path.with_name('FLAG'.lower()).touch()\nif path.exists(): launch(2)",
    "in_a_copied_folder": "if n.item(): shutil.copytree('data', folder / 'copy')\nif isfile(folder / 'copy/a'): launch(2)",
    "in_each_turn": "for _ in range(2 * (n.item() > 1)): path.touch()\nif path.exists(): launch(2)",
}
HARMLESS = {
    "best_is_tested": BEST + "if os.path.exists(path):\n    model.load_state_dict(torch.load(path))\n    launch(2)",
    "copy_of_the_last_is_tested": "with open(last := folder / 'last.pt', 'wb') as file: torch.save(model.state_dict(), file)\n"
    + "if loss < 1: shutil.copy(last, folder / 'best.pt')\nif isfile(folder / 'best.pt'): launch(2)",
    "best_is_asserted": BEST + "assert path.is_file()",
    "latest_is_loaded": BEST + "model.load_state_dict(torch.load(sorted(glob.glob(f'{folder}/*'))[-1]))",
    "size_is_shown": BEST + "print(os.path.getsize(path), path.stat().st_size / 1024, os.listdir(folder))",
    "header_is_written_once": BEST
    + textwrap.dedent("""
        import csv
        for step in range(2):
            is_new = not os.path.exists(folder / "log.csv")
            with open(folder / "log.csv", "a") as file:
                table = csv.DictWriter(file, ["loss"])
                if is_new: table.writeheader()
                table.writerow({"loss": launch().item()})
    """),
    "old_one_is_removed": BEST + "if path.exists(): path.unlink()",
    "data_is_listed": "(data := folder / 'data').mkdir(); (data / 'a').touch()\n"
    + BEST
    + "launch(len(os.listdir(data)))",
    "another_file_is_missing": BEST + "if os.path.exists(folder / 'resume'): launch(2)",
    "data_is_filtered": "if n.item(): open(f'{folder}/{len(sys.argv)}.py', 'w').close()\nlaunch(len([one for one in [__file__] if isfile(one)]))",
    "next_fold_resumes": BEST + "(fold := folder / '2').mkdir(exist_ok=True)\nif (fold / 'resume').exists(): launch(2)",
    "next_seed_resumes": textwrap.dedent("""
        def save_best(out):
            os.makedirs(out, exist_ok=True)
            torch.save(model.state_dict(), os.path.join(out, "best.pt"))
        for seed in range(2):
            os.makedirs(out := f"{folder}/{seed}", exist_ok=True)
            if os.path.exists(f"{out}/last.pt"): launch(2)
            if n.item() / 8 > 0: save_best(out)
            if n.item() / 8 > 0: torch.save(model.state_dict(), f"{out}/best_{seed}.pt")
    """),
    "nothing_was_chosen": "path.write_text(str(loss.item()))\nif not path.exists(): launch(2)",
    "question_is_sent_on": "assert pickle.loads(pickle.dumps(isfile)) is isfile",
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    bodies = COUNTS | {name: f"{body}\nlaunch()" for name, body in HARMLESS.items()}
    bodies = {name: HEAD + body for name, body in bodies.items()}
    return Batch(tmp_path_factory.mktemp("chosen"), bodies, thoroughness="capture")


@pytest.mark.parametrize("name", COUNTS)
def test_it_counts_if_the_answer_can_lead_to_a_launch(batch, name):
    assert {gap.code for gap in batch[name].gaps} == {"uncomputed-value"}, batch.output[name]


@pytest.mark.parametrize("name", HARMLESS)
def test_ordinary_bookkeeping_reads_nothing(batch, name):
    assert batch[name].gaps == (), batch.output[name]
