"""Which envs look like secrets."""

import pytest

from sky_ext import Task
from sky_ext.task import variables

SECRET = """
WANDB_API_KEY HF_TOKEN HF_TOKEN_2 HF_TOKEN_WRITE TOKEN token PGPASSWORD DB_PASS MYSQL_PWD
AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AZURE_STORAGE_KEY OPENAI_KEY API_KEY_OPENAI apiKey GH_PAT
CLIENT_SECRET SECRET_KEY_BASE SLACK_WEBHOOK_URL GCP_SERVICE_ACCOUNT_JSON NGROK_AUTHTOKEN"""
PLAIN = """
MAX_TOKENS MAX_NEW_TOKENS TOKENIZER TOKENIZERS_PARALLELISM EOS_TOKEN PAD_TOKEN_ID MAX_TOKEN
TOKEN_LIMIT TOKENS_PER_STEP LOSS_PER_TOKEN NUM_KEY_VALUE_HEADS SORT_KEY KEYFRAMES MONKEY PASS_AT_K
HF_TOKEN_PATH PASSWORD_FILE AWS_ACCESS_KEY_ID SSH_PUBLIC_KEY SECRETARY AUTHOR PATH LR"""


def test_names_decide():
    envs = dict.fromkeys([*SECRET.split(), *PLAIN.split()], "512")

    shown = variables.masked(envs)

    assert shown == envs | dict.fromkeys(SECRET.split(), "***")
    assert variables.secret_like(envs) == variables.secret_like(shown) == SECRET.split()


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("postgres://me:p@w/d@db:5432/x", "postgres://me:***@db:5432/x"),
        ("redis://:pw@db", "redis://:***@db"),
        ("https://token@host/a.git", "https://***@host/a.git"),
        ("https://host/a?sv=1&sig=abc&b=2", "https://host/a?sv=1&sig=***&b=2"),
        ("hf_" + "a" * 34, "***"),
        ("https://host:8443/@scope/a", "https://host:8443/@scope/a"),
        ("ssh://git@host/a", "ssh://git@host/a"),
    ],
)
def test_so_do_values(value, shown):
    assert variables.masked({"WHERE": value}) == {"WHERE": shown}


def test_the_notice_names_the_env_and_the_flag_but_no_value():
    (notice,) = Task.from_dict({"envs": {"HF_TOKEN": "zq8", "MAX_TOKENS": 5}}).notices

    assert "--secret HF_TOKEN" in notice
    assert "zq8" not in notice and "MAX_TOKENS" not in notice
    assert not Task.from_dict({"envs": {"HF_TOKEN": None}}, secrets={"HF_TOKEN": "zq8"}).notices
