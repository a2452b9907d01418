"""Teaches a tiny GPT-2 to add, and resumes from its last checkpoint if there is one.

Nothing here knows of sky-ext, and nothing is downloaded.
"""

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


def example(first: int, second: int) -> dict[str, list[int]]:
    tokens = list(f"{first:02}+{second:02}={first + second:03}".encode())
    return {"input_ids": tokens, "labels": tokens}


def main() -> None:
    set_seed(0)
    config = GPT2Config(
        vocab_size=64, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    arguments = TrainingArguments(
        output_dir="ckpt",
        max_steps=6400,
        per_device_train_batch_size=16,
        learning_rate=1e-3,
        save_steps=400,
        save_total_limit=2,
        logging_steps=400,
        disable_tqdm=True,
    )
    sums = [example(first, second) for first in range(100) for second in range(100)]
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=sums)

    last = get_last_checkpoint(arguments.output_dir)
    print(f"starting from {last or 'step 0'}", flush=True)
    trainer.train(resume_from_checkpoint=last)
    trainer.save_model("model")


if __name__ == "__main__":
    main()
