# Simple-ViLMedSAM on several data sets, to be scored on one that it never saw.
extends: vilmedsam
