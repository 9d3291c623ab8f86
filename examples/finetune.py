"""Fine-tunes a transformers model on a text file, with LoRA, checkpointing and packed batches.

    pip install '.[hf]' peft accelerate
    python examples/finetune.py --model Qwen/Qwen3.5-0.8B --text notes.txt

Each paragraph is an example, and a long one is cut into several. A batch is one row with its
examples end to end, so nothing is padded. The one line that differs from any other Trainer script
is `sennit.hf.patch(model)`.
"""

import argparse
import math
import re
from pathlib import Path

import peft
import torch
import transformers

import sennit.hf


def cut(ids: list[int], length: int) -> list[list[int]]:
    """Pieces that overlap by one token, so that every token but the first is a target once."""
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length - 1)]


def main(argv: list[str] | None = None) -> transformers.Trainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="Qwen/Qwen3.5-0.8B", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to train on")
    parser.add_argument(
        "--output", type=Path, default="adapter", help="a new or empty folder for the LoRA adapter"
    )
    parser.add_argument("--overwrite", action="store_true", help="write into a folder with files")
    parser.add_argument(
        "--steps", type=int, help="by default 100, or as many as it takes to see the whole text"
    )
    parser.add_argument("--batch-size", type=int, default=8, help="examples in a step")
    parser.add_argument("--max-length", type=int, default=2048, help="tokens in an example")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    args = parser.parse_args(argv)

    if args.max_length < 2 or args.batch_size < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--max-length must be at least 2, and --batch-size and --steps at least 1")
    if args.output.exists() and not args.output.is_dir():
        parser.error(f"{args.output} is not a folder")
    if not args.overwrite and any(args.output.glob("*")):
        parser.error(f"{args.output} is not empty: choose another --output, or pass --overwrite")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8: {error}")
    if "\0" in text:
        parser.error(f"{args.text} holds NUL characters, as UTF-16 does: save it as UTF-8")
    paragraphs = [each.strip() for each in re.split(r"\n\s*\n", text) if each.strip()]
    if not paragraphs:
        parser.error(f"{args.text} holds no text")

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    # A text that quotes a special token is still text.
    encoded = tokenizer(paragraphs, split_special_tokens=True, verbose=False)["input_ids"]
    examples = [
        {"input_ids": piece}
        for ids in encoded
        for piece in cut([*ids, tokenizer.eos_token_id], args.max_length)
    ]
    one_pass = math.ceil(len(examples) / args.batch_size)
    steps = args.steps or max(100, one_pass)
    print(f"{len(examples)} examples, so one pass takes {one_pass} steps. Training for {steps}.")

    gpu = torch.cuda.is_available()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16 if gpu else torch.float32
    )
    sennit.hf.patch(model)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")

    trainer = transformers.Trainer(
        model=peft.get_peft_model(model, lora),
        train_dataset=examples,
        # Its position_ids restart with each example, so the patch keeps those apart in all mixers.
        data_collator=transformers.DataCollatorWithFlattening(),
        args=transformers.TrainingArguments(
            output_dir=str(args.output),
            max_steps=steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            gradient_checkpointing=True,
            bf16=gpu,
            dataloader_pin_memory=gpu,
            logging_steps=max(steps // 10, 1),
            save_strategy="no",
        ),
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
