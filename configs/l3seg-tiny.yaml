# A small L³Seg on random encoders: no download, and minutes on a laptop.
extends: l3seg
model:
  vision: random-tiny
  text: random-tiny
  image_size: 64
train:
  epochs: 10
  batch_size: 16
  learning_rate: 6.0e-3
