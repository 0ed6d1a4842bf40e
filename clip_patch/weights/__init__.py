"""Finding weights, and reading each layout into one: OpenAI's tensor names, extended for SigLIP."""
