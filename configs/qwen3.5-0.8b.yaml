# Qwen 3.5 0.8B's text model. docs/config.md explains every key.
#
# Tested on: a tiny random qwen3_5_text model in Genie. Not on the real weights, and not on a device.

model:
  id: Qwen/Qwen3.5-0.8B
  vision: false

target:
  soc: SM8750
  context_length: 4096
  embedding: table

output: out/qwen3.5-0.8b
