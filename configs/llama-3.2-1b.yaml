# Llama 3.2 1B. It is gated: accept its licence on the Hub, then run `hf auth login`.
# docs/config.md explains every key.
#
# Tested on: random weights of this shape through to the bundle (at w8a16, context 1024), and a
# tiny random model with llama3 RoPE in Genie. Not on the real weights, or on a device.

model:
  id: meta-llama/Llama-3.2-1B-Instruct

quantizer:
  preset: w4a16-block

target:
  soc: SM8750
  context_length: 4096
  embedding: table

output: out/llama-3.2-1b
