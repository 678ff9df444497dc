"""The commands: a parser, and a module for each with a `main(argv)`."""
