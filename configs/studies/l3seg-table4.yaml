extends: l3seg-table1
title: L³Seg on a share of the training images
source: Table 4 of the L³Seg paper
costs: []
rows:
  - name: 25%
    share: 0.25
    paper:
      qata-cov19: {dice: 86.15, iou: 77.43}
      kvasir-seg: {dice: 83.06, iou: 72.50}
      busi: {dice: 77.29, iou: 62.98}
  - name: 50%
    share: 0.5
    paper:
      qata-cov19: {dice: 87.10, iou: 80.98}
      kvasir-seg: {dice: 84.99, iou: 73.90}
      busi: {dice: 82.05, iou: 69.57}
  - name: 75%
    share: 0.75
    paper:
      qata-cov19: {dice: 89.59, iou: 81.80}
      kvasir-seg: {dice: 87.96, iou: 78.50}
      busi: {dice: 83.61, iou: 71.83}
  - name: 100%
    paper:
      qata-cov19: {dice: 90.98, iou: 83.46}
      kvasir-seg: {dice: 90.10, iou: 82.67}
      busi: {dice: 85.53, iou: 74.72}
