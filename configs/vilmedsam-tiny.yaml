# A small Simple-ViLMedSAM on a random SAM and CLIP: no download, and the word means nothing to it.
extends: vilmedsam
model:
  sam: random-tiny
  clip: random-tiny
  image_size: 64
  remat: false
train:
  epochs: 30
  micro_batch_size: null
  learning_rate: 2.0e-3
  adapter_learning_rate: 2.0e-3
