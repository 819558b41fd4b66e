extends: vilmedsam-zeroshot
title: Simple-ViLMedSAM adapted to that data set on ten images
rows:
  - name: Zero-shot
    paper:
      kvasir-seg: {dice: 59.83}
      isic: {dice: 79.65, iou: 70.67}
      covid-qu-ex: {dice: 82.60, iou: 74.82}
      chest-ct: {dice: 93.62, iou: 89.25}
  - name: Few-shot
    adapt: vilmedsam-fewshot
    source: a third party's summary of the main paper, not checked against the paper
    paper:
      kvasir-seg: {dice: 75.48}
      isic: {dice: 85.08}
      covid-qu-ex: {dice: 90.34}
      chest-ct: {dice: 94.13}
