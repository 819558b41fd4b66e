# L³Seg on Kvasir-SEG polyps, with the medvlsm prompts.
extends: l3seg
