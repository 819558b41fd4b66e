# Simple-ViLMedSAM on ten images, usually with --init from a zero-shot run.
extends: vilmedsam
data:
  shots: 10
train:
  epochs: 50
  learning_rate: 5.0e-5
  adapter_learning_rate: 1.0e-4
  warmup_fraction: 0
  halve_every_epochs: 10
