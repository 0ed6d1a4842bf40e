"""Checks that users can run: the authors' numbers, published figures, and what every method promises."""
