# Llama 3.2 3B. It is gated: accept its licence on the Hub, then run `hf auth login`.
# docs/config.md explains every key.
#
# Tested on: a tiny random model with llama3 RoPE in Genie. Not on this shape or the real weights,
# and not on a device.

model:
  id: meta-llama/Llama-3.2-3B-Instruct

quantizer:
  preset: w4a16-block

target:
  soc: SM8750
  context_length: 4096
  embedding: table

output: out/llama-3.2-3b
