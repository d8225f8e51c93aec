# SmolLM2-135M-Instruct with 4-bit weights. docs/config.md explains every key.

model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct

quantizer:
  # A scale for every 32 weights, rounded with GPTQ. w4a16 is a little smaller and less exact.
  preset: w4a16-block
  # average_bits: 4.5   # gives 8 bits to the modules that gain most

calibration:
  # At 4 bits the text matters: your own prompts and answers beat the built-in text.
  data: builtin

target:
  soc: SM8750
  context_length: 1024

output: out/llama-4bit
