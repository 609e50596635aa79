import shmemdoctor

report = shmemdoctor.check("train.py", ["--batch-size", "8"], devices=["t4", "rtx4090"])
for run in report.runs:
    for launch in run.launches:
        if launch.closest:
            print(run.device.name, launch.kernel, launch.required, launch.closest.setting)
assert report.is_complete and not report.has_failure
