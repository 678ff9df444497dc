"""The commands other than `train`. Each module has a `main(argv)`."""
