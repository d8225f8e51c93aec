# Qwen3 0.6B. docs/config.md explains every key.
#
# Tested on: a tiny random qwen3 model in Genie. Not on the real weights, and not on a device.

model:
  id: Qwen/Qwen3-0.6B

quantizer:
  preset: w8a16

target:
  soc: SM8750
  context_length: 4096
  embedding: table

output: out/qwen3-0.6b
