extends: l3seg-table1
title: L³Seg with LoRA in place of L³
source: Table 5 of the L³Seg paper
costs: [parameters]
notes:
  - The paper applies LoRA to a "projection head" that it does not define. Here it replaces every L³.
rows:
  - name: LoRA
    set: {model.projection: lora}
    parameters: 13.2
    paper:
      qata-cov19: {dice: 90.28, iou: 82.28}
      kvasir-seg: {dice: 86.76, iou: 76.61}
      busi: {dice: 83.18, iou: 72.68}
  - name: L³
    set: {model.projection: l3}
    parameters: 8.2
    paper:
      qata-cov19: {dice: 90.98, iou: 83.46}
      kvasir-seg: {dice: 90.10, iou: 82.67}
      busi: {dice: 85.53, iou: 74.72}
