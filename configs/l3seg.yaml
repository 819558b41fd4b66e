# L³Seg on your own images, masks and prompts, with the paper's encoders and settings.
model:
  family: l3seg
  vision: microsoft/swinv2-tiny-patch4-window8-256
  text: medicalai/ClinicalBERT
  projection: l3
  rank: 8
  image_size: 224
train:
  epochs: 200
  patience: 50
  batch_size: 32
  learning_rate: 3.0e-4
  final_learning_rate: 1.0e-6
  weight_decay: 0.01
