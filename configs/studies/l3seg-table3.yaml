extends: l3seg-table1
title: L³Seg with no text, part of it and all of it
source: Table 3 of the L³Seg paper
costs: []
rows:
  - name: No text
    set: {model.fusion: false}
    paper:
      qata-cov19: {dice: 87.62, iou: 81.06}
      kvasir-seg: {dice: 86.05, iou: 75.51}
      busi: {dice: 82.08, iou: 69.61}
  - name: Part A
    set: {data.prompts: part_a}
    paper:
      qata-cov19: {dice: 89.73, iou: 82.03}
      kvasir-seg: {dice: 88.69, iou: 79.68}
      busi: {dice: 83.47, iou: 71.63}
  - name: Part A + B
    set: {data.prompts: full}
    paper:
      qata-cov19: {dice: 90.98, iou: 83.46}
      kvasir-seg: {dice: 90.10, iou: 82.67}
      busi: {dice: 85.53, iou: 74.72}
