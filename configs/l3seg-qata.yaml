# L³Seg on QaTa-COV19 chest X-rays, with the LViT prompts.
extends: l3seg
