import shlex

import pytest

from shmemdoctor.checking.programs import subjects_of
from shmemdoctor.project.settings import Script
from shmemdoctor.store.redaction import Redaction, hidden

pytestmark = pytest.mark.quick
SECRET = "Zq81secretvalue7777777"
WITH_A_SECRET = [
    "env HF_TOKEN={} python a.py",
    "env -u X anything={} python a.py",
    "make train DATABASE={}",
    "python a.py --hub_token {}",
    "python a.py --api-key={}",
    "python a.py --db-password {}",
    "python a.py --wandb.key {}",
    "python a.py logger.api_key={}",
    "python a.py --env=MY_THING={}",
    "python a.py --store postgres://me:{}@host/db",
    "python a.py --data https://host/file?token={}&a=1",
    "python a.py hf_{}",
    "python a.py --header 'Authorization: Bearer {}'",
    """python a.py --config '{{"api_key": "{}"}}'""",
    "env 'PASSWORD=two {}' python a.py",
    "sh -c 'A={} python a.py'",
    "sh -c 'cd a&&(hub={} python a.py)'",
    """sh -c 'env "HF_TOKEN={}" python a.py "--token={}"'""",
    "sh -c 'python a.py --hub-token \\\n  {}'",
    "sh -c 'wandb login {}; python a.py'",
    "python a.py --api-keys {} --wandbkey {}",
    "python a.py --hf_token_write {} --jwt {}",
    "python a.py --store 'AccountName=a;AccountKey={}'",
    """bash -lc 'export b="x {}"; python a.py --token {}'""",
]
INNOCENT = [
    "env CUDA_VISIBLE_DEVICES=0,1 MASTER_PORT=29500 torchrun --nproc-per-node 2 a.py",
    "python a.py --max-tokens 512 --tokenizer gpt2 --max_new_token 8 --token-budget 4096 --use-auth-token --fast",
    "python a.py model=llama lr=0.001 --out=runs/a --author me --monkey 3 HEAD=64",
    "sh -c 'cd a && python b.py --size 3'",
]


@pytest.mark.parametrize("command", WITH_A_SECRET)
def test_a_secret_is_hidden_in_the_command_and_in_a_message(command):
    redaction = Redaction()
    words = shlex.split(command.format(SECRET, SECRET))
    shown = redaction.words(words)
    assert (SECRET in " ".join(shown), len(shown), shown[0]) == (False, len(words), words[0])
    assert SECRET not in redaction.message(f"Command {words} failed")
    assert hidden(shown) == shown


@pytest.mark.parametrize("command", INNOCENT)
def test_other_words_stay(command):
    assert list(hidden(words := shlex.split(command))) == words


def test_a_new_token_changes_nothing_and_another_value_does():
    assert hidden(["TOKEN=first"]) == hidden(["TOKEN=second"])
    assert hidden(["MODEL=first"]) != hidden(["MODEL=second"])


def test_commands_that_differ_only_in_a_secret_are_both_checked():
    scripts = [Script("env", (f"TOKEN={word}", "true"), is_command=True) for word in ("first", "second")]
    assert len(subjects_of(scripts)) == 2
