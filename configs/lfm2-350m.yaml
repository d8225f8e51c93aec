# LFM2 350M. docs/config.md explains every key.
#
# Tested on: a tiny random lfm2 model in Genie. Not on the real weights, and not on a device.

model:
  id: LiquidAI/LFM2-350M

target:
  soc: SM8750
  context_length: 4096

output: out/lfm2-350m
