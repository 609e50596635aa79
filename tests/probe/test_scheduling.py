from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import run_tasks
from shmemdoctor.devices import find_device
from shmemdoctor.options import Options
from shmemdoctor.protocol import Program, Task


class Order(Progress):
    def __init__(self):
        self.subjects = []

    def measured(self, run):
        self.subjects.append(run.subject)


def test_tasks_that_use_torch_compile_come_last_and_the_roomiest_gpu_first(tmp_path):
    (script := tmp_path / "empty.py").touch()
    program, order = Program("script", str(script)), Order()
    tasks = [Task(name, program, find_device(name), uses_torch_compile=True) for name in ("t4", "h100")]
    tasks.append(Task("plain", program, find_device("t4")))
    runs = run_tasks(tasks, Options(jobs=1, only_captures=True), order)
    assert order.subjects == ["plain", "h100", "t4"]
    assert [run.subject for run in runs] == ["t4", "h100", "plain"]
