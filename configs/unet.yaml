# A U-Net from scratch: no text and no download, at any model.image_size.
model:
  family: unet
  image_size: 256
augment:
  rotation: 10
  scale: 0.1
  translation: 0.05
train:
  epochs: 100
  patience: 25
  batch_size: 8
  learning_rate: 3.0e-3
  warmup_fraction: 0.05
