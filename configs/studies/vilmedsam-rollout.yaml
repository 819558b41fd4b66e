extends: vilmedsam-zeroshot
title: Simple-ViLMedSAM with attention rollout in place of M2IB
source: Table 4 of the Simple-ViLMedSAM supplement
rows:
  - name: Attention rollout
    set: {model.attribution: rollout}
    paper:
      kvasir-seg: {dice: 57.49}
      isic: {dice: 77.54}
      covid-qu-ex: {dice: 80.89}
      chest-ct: {dice: 90.87}
  - name: M2IB
    set: {model.attribution: m2ib}
    paper:
      kvasir-seg: {dice: 59.83}
      isic: {dice: 79.65}
      covid-qu-ex: {dice: 82.60}
      chest-ct: {dice: 93.62}
