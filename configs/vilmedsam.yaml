# Simple-ViLMedSAM on your own images and masks, with the paper's models and settings.
model:
  family: vilmedsam
  sam: facebook/sam-vit-huge
  clip: microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224
  rank: 4
  image_size: 1024
data:
  prompts: word
train:
  epochs: 100
  batch_size: 8
  micro_batch_size: 1
  learning_rate: 1.0e-4
  adapter_learning_rate: 2.0e-4
  warmup_fraction: 0.05
  weight_decay: 1.0e-4
  monitor: dice_mean
