# SmolLM2-135M-Instruct with 8-bit weights, for a Snapdragon 8 Elite.
# `qexport init MODEL` writes a config that explains the keys; docs/config.md lists them all.

model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct

quantizer:
  preset: w8a16

target:
  soc: SM8750
  context_length: 1024
  prefill_length: 128

output: out/llama
