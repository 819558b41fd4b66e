title: L³Seg on X-ray, endoscopy and ultrasound
source: Table 1 of the L³Seg paper
recipe: l3seg
protocol: within
metric: pooled
costs: [parameters, gflops]
datasets:
  qata-cov19: {train: 7145, test: 2113}
  kvasir-seg: {train: 800, test: 200}
  busi: {train: 623, test: 157}
rows:
  - name: L³Seg
    parameters: 8.2
    gflops: 5.1
    paper:
      qata-cov19: {dice: 90.98, iou: 83.46}
      kvasir-seg: {dice: 90.10, iou: 82.67}
      busi: {dice: 85.53, iou: 74.72}
