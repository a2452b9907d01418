"""OpenAI's client chats with a real model through the gateway."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.fakes import cache

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

ENVIRONMENT = cache.FOLDER / "model"
MODEL = ENVIRONMENT / "SmolLM2"
CLIENT = """
import json, sys, time, openai
url, token, model = sys.argv[1:]
try:
    openai.OpenAI(base_url=url, api_key="wrong").models.list()
except openai.AuthenticationError as error:
    refusal = error.body["message"]
question = [{"role": "user", "content": "What is the capital of France?"}]
stream = openai.OpenAI(base_url=url, api_key=token).chat.completions.create(
    model=model, messages=question, max_tokens=24, temperature=0, stream=True
)
pieces = [(c.choices[0].delta.content, time.time()) for c in stream if c.choices]
print(json.dumps({"refusal": refusal, "pieces": [each for each in pieces if each[0]]}))
"""


@pytest.fixture(scope="session")
def model():
    """Install PyTorch, and fetch the model from Hugging Face."""
    requirements = Path(__file__).with_name("requirements.txt")

    def build(folder):
        cache.make_virtualenv(folder, requirements)
        fetch = Path(__file__).with_name("fetch_model.py")
        subprocess.run([folder / "bin/python", fetch, MODEL], check=True)

    cache.once(ENVIRONMENT, build, requirements.read_text())


def test_the_openai_client_streams_a_chat_from_a_real_model(model, cli, web, runpod):
    runpod.share_python()
    runpod.shared.append(ENVIRONMENT)
    web.resources = runpod.one_node
    server = f"{ENVIRONMENT}/bin/transformers serve {MODEL} --device cpu --port $SKY_EXT_SERVE_PORT"
    web.up("-d", "--env", "HF_HUB_OFFLINE=1", run=server, readiness_probe="/health")
    web.wait_for({1: "READY"}, timeout=600)

    client = [ENVIRONMENT / "bin/python", "-c", CLIENT, f"{web.url}/v1", web.token, MODEL]
    said = json.loads(subprocess.check_output(client, env=cli.environment()))

    texts, times = zip(*said["pieces"], strict=True)
    print(said)
    assert "Paris" in "".join(texts)
    assert len(texts) > 3
    assert times[-1] - times[0] > 0.02, "The pieces came all at once."
    assert "sky-ext serve token" in said["refusal"]
    web.down()
    assert runpod.holdings() == []
