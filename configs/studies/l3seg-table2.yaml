extends: l3seg-table1
title: L³Seg with ordinary layers in place of L³
source: Table 2 of the L³Seg paper
notes:
  - The paper does not define its variants, so their sizes here differ from its own.
rows:
  - name: Linear, frozen encoder
    set: {model.projection: frozen}
    parameters: 13.8
    gflops: 9.9
    paper:
      qata-cov19: {dice: 89.50, iou: 81.65}
      kvasir-seg: {dice: 87.74, iou: 78.15}
      busi: {dice: 82.53, iou: 72.21}
  - name: Linear, trained encoder
    set: {model.projection: dense}
    parameters: 41.4
    gflops: 9.9
    paper:
      qata-cov19: {dice: 90.64, iou: 82.89}
      kvasir-seg: {dice: 88.18, iou: 80.48}
      busi: {dice: 84.42, iou: 73.05}
  - name: L³
    set: {model.projection: l3}
    parameters: 8.2
    gflops: 5.1
    paper:
      qata-cov19: {dice: 90.98, iou: 83.46}
      kvasir-seg: {dice: 90.10, iou: 82.67}
      busi: {dice: 85.53, iou: 74.72}
