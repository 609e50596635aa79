"""Ordinary scripts of transformers end in one start, and their results still count where they lead to a launch."""

import importlib.util
import textwrap

import pytest
from support import Batch

pytestmark = [
    pytest.mark.download,
    pytest.mark.exhaustive,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="it needs transformers and accelerate"),
    pytest.mark.xdist_group("transformers"),
]

# The interpreter cannot run inline assembly, so any read of what the model gives is a gap.
HEAD = """
os.environ["USE_HUB_KERNELS"] = "NO"
del sys.path[0], sys.modules["kernels"]  # transformers looks for a package of that name
import numpy as np, tokenizers, transformers
@triton.jit
def opaque(out, SIZE: tl.constexpr):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, 7;", "=r", [], tl.int32, True, 1))
def launch(size):
    opaque[(1,)](out := torch.zeros(1, device="cuda"), size)
    return out
sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=16)
def made(kind):
    model = kind(transformers.LlamaConfig(**sizes, pad_token_id=0, eos_token_id=0, bos_token_id=1)).cuda()
    model.model.norm.register_forward_hook(lambda _, __, out: out + launch(1))
    return model
"""
TRAINER = """
rows, folder = [{"input_ids": torch.full((4,), 1 + n), "labels": n % 2} for n in range(4)], __file__ + ".out"
def scores(p):
    hits = p.predictions.argmax(-1) == p.label_ids
    return {"accuracy": hits.mean(), "hits": hits.sum(), "each": [float(hit) for hit in hits]}
def trained(*callbacks, scores=scores):
    each = dict(eval_strategy="epoch", save_strategy="epoch", logging_steps=1, save_total_limit=1, disable_tqdm=True)
    best = dict(load_best_model_at_end=True, metric_for_best_model="accuracy")
    trainer = transformers.Trainer(
        made(transformers.LlamaForSequenceClassification),
        transformers.TrainingArguments(folder, num_train_epochs=3, report_to=[], **each, **best),
        train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks), compute_metrics=scores,
    )
    trainer.train()
    return trainer
"""
GENERATOR = """
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(16)}, "w0"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
model, prompt = made(transformers.LlamaForCausalLM), torch.tensor([[1, 2]], device="cuda")
"""
ORDINARY = {
    "training": TRAINER
    + textwrap.dedent("""
        class Best(transformers.TrainerCallback):
            best = -1
            def on_evaluate(self, args, state, control, metrics, model, **_):
                if metrics["eval_accuracy"] > self.best:
                    self.best = metrics["eval_accuracy"]
                    model.save_pretrained(folder + "/best")
        trainer = trained(Best(), transformers.EarlyStoppingCallback(1))
        assert trainer.state.global_step == 3
        trainer.save_metrics("eval", trainer.evaluate()); trainer.save_metrics("again", trainer.evaluate())
        with open(folder + "/labels.txt", "w") as file:
            for label in np.argmax(trainer.predict(rows).predictions, axis=-1): file.write(f"{label}\\n")
        transformers.AutoModelForSequenceClassification.from_pretrained(folder + "/best")
        launch(2)
    """),
    "scoring_with_libraries": GENERATOR
    + TRAINER
    + textwrap.dedent("""
        def decoded(p):
            import re, collections
            from transformers.utils import logging
            texts = [text for text in tokenizer.batch_decode(p.predictions.argmax(-1)[:, None]) if re.match("w", text)]
            return {**scores(p), "kinds": len(collections.Counter(texts))}
        print(f"{trained(scores=decoded).evaluate()['eval_hits']:d}")
        launch(2)
    """),
    "generating": GENERATOR
    + textwrap.dedent("""
        steps = []
        model.register_forward_hook(lambda *_: steps.append(1))
        for options in ({}, dict(do_sample=True, top_p=0.9, temperature=0.7, repetition_penalty=1.1)):
            out = model.generate(prompt, max_new_tokens=5, **options)
            print(tokenizer.decode(out[0][prompt.shape[1]:], skip_special_tokens=True), tokenizer.batch_decode(out))
        assert len(steps) >= 10
        launch(2)
    """),
}
TRAPS = {
    "callback": TRAINER
    + textwrap.dedent("""
        class Retry(transformers.TrainerCallback):
            def on_evaluate(self, *_, metrics, **__):
                if metrics["eval_accuracy"] > 0.9: launch(2)
        trained(Retry())
    """),
    "evaluated": TRAINER + "if trained().evaluate()['eval_loss'] > 5: launch(2)",
    "counted": TRAINER + "if trained().evaluate()['eval_hits'] > 3: launch(2)",
    "turns": TRAINER + "for _ in range(trained().evaluate()['eval_hits']): launch(2)",
    "listed": TRAINER + "if trained().evaluate()['eval_each'][0] > 1: launch(2)",
    "predicted": TRAINER + "if trained().predict(rows).predictions.max() > 5: launch(2)",
    "saved_metrics": TRAINER
    + "trainer = trained(); trainer.save_metrics('eval', trainer.evaluate())\n"
    + "if '0.123' in open(folder + '/all_results.json').read(): launch(2)",
    "length_of_the_text": GENERATOR + "launch(model.generate(prompt, max_new_tokens=5).shape[1])",
    "words_of_the_text": GENERATOR
    + "if 'w7' in tokenizer.decode(model.generate(prompt, max_new_tokens=5)[0]): launch(2)",
}
IN_THE_SCORES = {
    "launching": "def retrying(p): return scores(p) if p.predictions.max() < 5 else launch(2)\ntrained(scores=retrying)",
    "judging": "class Judge:\n    net = torch.nn.Linear(2, 2)\n"
    + "    def __call__(self, p): return scores(p) if p.predictions.max() < 5 else self.net(None)\ntrained(scores=Judge())",
    "in_a_lambda": "trained(scores=lambda p: scores(p) if p.predictions.max() < 5 else launch(2))",
    "text": "if 'x' in trained(scores=lambda p: {**scores(p), 'all': str(p.predictions)}).evaluate()['eval_all']: launch(2)",
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    bodies = ORDINARY | TRAPS | {name: TRAINER + body for name, body in IN_THE_SCORES.items()}
    bodies = {name: HEAD + body for name, body in bodies.items()}
    return Batch(tmp_path_factory.mktemp("transformers"), bodies, thoroughness="capture")


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_script_reads_nothing(batch, name):
    assert batch[name].gaps == (), batch.output[name]
    assert batch[name].launches[-1].constants["SIZE"] == 2


@pytest.mark.parametrize("name", TRAPS)
def test_a_result_that_can_lead_to_a_launch_is_a_read(batch, name):
    line = batch.line(name, "launch(model" if name.startswith("length") else "launch(2)")
    assert {gap.code for gap in batch[name].gaps} == {"uncomputed-value"}
    assert batch[name].gaps[0].site.endswith(line)


@pytest.mark.parametrize("name", IN_THE_SCORES)
def test_scores_that_cannot_be_followed_are_a_read_with_a_way_out(batch, name):
    (gap,) = batch[name].gaps
    assert gap.code == "uncomputed-value"
    assert "compute_metrics" in gap.advice
