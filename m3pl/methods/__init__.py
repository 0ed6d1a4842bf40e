"""What a file in trainers/ builds on."""

from clip_patch.edits import Edit, Site
from m3pl.config.settings import PRECISIONS, Role, setting
from m3pl.methods.base import Candidate, Features, Method, Objective, Shots
from m3pl.methods.known import KnownClasses
from m3pl.methods.recipes import Recipe, Recipes
from m3pl.methods.registry import register
from m3pl.methods.step import Part, Step
from m3pl.methods.wording import Classes, Wording

__all__ = [
    "PRECISIONS", "Candidate", "Classes", "Edit", "Features", "KnownClasses", "Method", "Objective", "Part",
    "Recipe", "Recipes", "Role", "Shots", "Site", "Step", "Wording", "register", "setting",
]  # fmt: skip
