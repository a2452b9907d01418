"""Saves a small chat model in the given folder, since tests have no way out to fetch one."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

for kind in (AutoTokenizer, AutoModelForCausalLM):
    kind.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(sys.argv[1])
