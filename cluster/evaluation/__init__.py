"""How robust models are: accuracy by resolution, under corruptions and under attacks."""
