title: Simple-ViLMedSAM on a data set that it never saw
source: Tables 3 and 4 of the Simple-ViLMedSAM supplement
recipe: vilmedsam-zeroshot
protocol: leave-one-out
metric: mean
datasets:
  kvasir-seg: {train: 700, val: 100, test: 200, text: polyp}
  isic: {train: 810, val: 90, test: 379, text: skin melanoma}
  covid-qu-ex: {train: 16280, val: 1372, test: 957, text: lung}
  chest-ct: {train: 7959, val: 3010, test: 1800, text: lung}
rows:
  - name: Zero-shot
    paper:
      kvasir-seg: {dice: 59.83}
      isic: {dice: 79.65, iou: 70.67}
      covid-qu-ex: {dice: 82.60, iou: 74.82}
      chest-ct: {dice: 93.62, iou: 89.25}
