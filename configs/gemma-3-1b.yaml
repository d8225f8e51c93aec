# Gemma 3 1B. It is gated: accept its licence on the Hub, then run `hf auth login`.
# docs/config.md explains every key.
#
# Tested on: random weights of this shape through to the bundle, and a tiny random model with a
# sliding window in Genie. Not on the real weights, or on a device.

model:
  id: google/gemma-3-1b-it

quantizer:
  preset: w4a16-block

target:
  soc: SM8750
  context_length: 4096   # 22 of its 26 layers see 512 tokens, and get a shorter KV cache
  embedding: table

output: out/gemma-3-1b
