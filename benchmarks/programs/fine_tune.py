"""A TRL and LoRA fine-tune that logs in many ways, and goes on with its best checkpoint: fine_tune.py [quiet]"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import pandas
import transformers
from datasets import Dataset
from liger_kernel.transformers import apply_liger_kernel_to_llama
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = Path(tempfile.mkdtemp())


class Table(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        with (folder / "log.csv").open("a", newline="") as file:
            csv.DictWriter(file, ["step", "loss"], extrasaction="ignore").writerow({"step": state.global_step, **logs})
        with (folder / "log.jsonl").open("a") as file:
            file.write(json.dumps(logs) + "\n")

    def on_evaluate(self, args, state, control, metrics, **_):
        print(f"step {state.global_step}: {metrics['eval_loss']:.3f}")
        pandas.DataFrame(state.log_history).to_csv(folder / "history.csv")


apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
texts = Dataset.from_list([{"text": f"What is {n} times two? It is {2 * n}."} for n in range(32)])
data = texts.train_test_split(test_size=2, seed=0)
often = {"logging_steps": 1, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"}
best = {"load_best_model_at_end": True, "save_total_limit": 1}
shown = {"report_to": "tensorboard", "disable_tqdm": bool(sys.argv[1:])}
trainer = SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=2),
    SFTConfig(str(folder), max_steps=4, per_device_train_batch_size=2, **often, **best, **shown),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    callbacks=[Table()],
)
result = trainer.train()
trainer.log_metrics("train", result.metrics)
trainer.save_metrics("train", result.metrics)
trainer.save_model()
metrics = trainer.evaluate()
trainer.save_metrics("eval", metrics)
print("good enough" if metrics["eval_loss"] < 2 else "train on", pandas.read_csv(folder / "history.csv").tail())
