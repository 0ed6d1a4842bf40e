"""From run folders to the papers' tables."""
