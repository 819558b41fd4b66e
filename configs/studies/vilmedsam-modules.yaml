extends: vilmedsam-zeroshot
title: Simple-ViLMedSAM with and without LoRA, the prompter (IPP) and the decoder (BID)
source: Table 3 of the Simple-ViLMedSAM supplement
unscored: [kvasir-seg]
notes:
  - The supplement does not define its ablations. Without IPP the map is constant; without BID there is no attention.
rows:
  - name: No module
    set: {model.rank: 0, model.prompter: false, model.decoder: false}
    paper:
      isic: {dice: 70.84, iou: 61.36}
      covid-qu-ex: {dice: 60.85, iou: 50.76}
      chest-ct: {dice: 66.45, iou: 53.52}
  - name: IPP
    set: {model.rank: 0, model.prompter: true, model.decoder: false}
    paper:
      isic: {dice: 73.24, iou: 65.20}
      covid-qu-ex: {dice: 75.13, iou: 62.59}
      chest-ct: {dice: 76.75, iou: 64.61}
  - name: IPP + BID
    set: {model.rank: 0, model.prompter: true, model.decoder: true}
    paper:
      isic: {dice: 75.82, iou: 66.59}
      covid-qu-ex: {dice: 76.47, iou: 65.90}
      chest-ct: {dice: 78.79, iou: 67.78}
  - name: LoRA
    set: {model.prompter: false, model.decoder: false}
    paper:
      isic: {dice: 74.24, iou: 67.20}
      covid-qu-ex: {dice: 77.50, iou: 64.83}
      chest-ct: {dice: 80.07, iou: 74.03}
  - name: LoRA + BID
    set: {model.prompter: false, model.decoder: true}
    paper:
      isic: {dice: 75.37, iou: 68.31}
      covid-qu-ex: {dice: 78.43, iou: 66.84}
      chest-ct: {dice: 82.33, iou: 77.07}
  - name: LoRA + IPP
    set: {model.prompter: true, model.decoder: false}
    paper:
      isic: {dice: 78.50, iou: 69.56}
      covid-qu-ex: {dice: 81.23, iou: 69.95}
      chest-ct: {dice: 90.45, iou: 84.40}
  - name: LoRA + IPP + BID
    set: {model.prompter: true, model.decoder: true}
    paper:
      isic: {dice: 79.65, iou: 70.67}
      covid-qu-ex: {dice: 82.60, iou: 74.82}
      chest-ct: {dice: 93.62, iou: 89.25}
