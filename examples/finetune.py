"""Fine-tunes a transformers model on a text file, with LoRA, checkpointing and packed batches.

    pip install 'sennit[hf]' peft accelerate
    python examples/finetune.py --model Qwen/Qwen3.5-0.8B --text notes.txt

Each paragraph is an example. A batch is one row with its examples end to end, so nothing is padded.
The one line that differs from any other Trainer script is `sennit.hf.patch(model)`.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import sennit.hf


def main(argv: list[str] | None = None) -> transformers.Trainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="Qwen/Qwen3.5-0.8B", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to train on")
    parser.add_argument("--output", default="adapter", help="the folder for the LoRA adapter")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8, help="paragraphs in a step")
    parser.add_argument("--max-length", type=int, default=2048, help="tokens in a paragraph")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    args = parser.parse_args(argv)

    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    paragraphs = [each.strip() for each in text.split("\n\n") if each.strip()]
    if not paragraphs:
        parser.error(f"{args.text} holds no text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    encoded = tokenizer(paragraphs, truncation=True, max_length=args.max_length - 1)
    examples = [{"input_ids": [*ids, tokenizer.eos_token_id]} for ids in encoded["input_ids"]]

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
            output_dir=args.output,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            gradient_checkpointing=True,
            bf16=gpu,
            dataloader_pin_memory=gpu,
            logging_steps=max(args.steps // 10, 1),
            save_strategy="no",
        ),
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
