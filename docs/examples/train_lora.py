"""Train a small LoRA that turns a support message into a ticket, on invented, model-written text.

Writes tickets-lora/, train.jsonl, held-out.jsonl and task.jsonl to the working directory.
"""

import json
import random
from pathlib import Path

import peft
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Turn the message into a ticket."
NAMES = ["Maren", "Tobias", "Priya", "Kofi", "Elena", "Hiro", "Amara", "Luis"]
THINGS = ["kettle", "desk lamp", "rain jacket", "bicycle pump", "coffee grinder", "backpack"]
COMPLAINTS = {
    "returns": ["arrived broken", "is the wrong size", "stopped working", "is not what I chose"],
    "shipping": ["has not come yet", "went to my old address", "is a week late", "got lost"],
    "billing": ["was charged twice", "cost more than listed", "has no invoice", "was overcharged"],
}


def ticket(generator: random.Random) -> list[dict[str, str]]:
    team, order = generator.choice(list(COMPLAINTS)), generator.randrange(1000, 10000)
    numbers = [f"The order is {order}.", f"My extension is {generator.randrange(1000, 10000)}."]
    generator.shuffle(numbers)
    thing, complaint = generator.choice(THINGS), generator.choice(COMPLAINTS[team])
    message = f"Hi, I am {generator.choice(NAMES)}. My {thing} {complaint}. {' '.join(numbers)}"
    return [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": message},
        {"role": "assistant", "content": json.dumps({"team": team, "order": order})},
    ]


def main() -> None:
    generator = random.Random(0)
    sizes = {"train": 240, "held-out": 60, "task": 200}
    chats = {name: [ticket(generator) for _ in range(size)] for name, size in sizes.items()}
    for name, part in chats.items():
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps({'messages': c})}\n" for c in part))

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for start in range(0, len(chats["train"]), 4):
        batch = chats["train"][start : start + 4]
        inputs = tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for row, chat in zip(labels, batch, strict=True):  # learn the answers alone
            asked = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)
            row[: len(asked["input_ids"])] = -100
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("tickets-lora")


if __name__ == "__main__":
    main()
