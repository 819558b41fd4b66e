from medseg_jax.cli import main

main()
