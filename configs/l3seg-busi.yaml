# L³Seg on BUSI breast ultrasound, with the medvlsm prompts.
extends: l3seg
