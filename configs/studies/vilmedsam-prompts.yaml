extends: vilmedsam-zeroshot
title: Simple-ViLMedSAM asked with a word and with a long description
notes:
  - Both rows score the same models, which trained on words. The supplement gives no scores for long prompts.
rows:
  - name: One word
    paper:
      kvasir-seg: {dice: 59.83}
      isic: {dice: 79.65, iou: 70.67}
      covid-qu-ex: {dice: 82.60, iou: 74.82}
      chest-ct: {dice: 93.62, iou: 89.25}
  - name: Long description
    long_prompts: true
