model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  adapter: tickets-lora

chat:
  system_prompt: Turn the message into a ticket.

calibration:
  data: train.jsonl

evaluation:
  data: held-out.jsonl
  prompts: task.jsonl
  match: json
  answer_tokens: 20
  max_lost: 2

target:
  soc: [8 Elite, X Elite]
  context_length: 256
  prefill_length: 64
  embedding: table

output: out/tickets
