"""Installs trainers/, datasets/, configs/ and one run inside m3pl, where they cannot shadow other packages."""

from setuptools import find_packages, setup

MOVED = {"m3pl.trainers": "trainers", "m3pl.datasets": "datasets", "m3pl.configs": "configs", "m3pl.results": "results"}

setup(
    packages=[*find_packages(include=["m3pl", "m3pl.*", "clip_patch", "clip_patch.*"]), *MOVED],
    package_dir=MOVED,
    include_package_data=False,
    package_data={
        "clip_patch": ["py.typed", "pocket/*"],
        "m3pl": ["py.typed"],
        "m3pl.analysis": ["*.csv"],
        "m3pl.labelling": ["static/*"],
        "m3pl.reports": ["*.csv"],
        "m3pl.verification": ["references/*"],
        "m3pl.datasets": ["pocket_data/*"],
        "m3pl.configs": ["**/*.yaml"],
        "m3pl.results": ["vit-b-16/eurosat/m3pl/seed1/**/*"],  # for `m3pl verify --only trained`
    },
)
