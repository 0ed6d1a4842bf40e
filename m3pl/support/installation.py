"""The version, and where trainers/, datasets/ and configs/ lie.

Installed, they are inside the package, where they cannot shadow other packages of those names. In a checkout
they are beside it, as the lineage's users expect.
"""

from pathlib import Path

VERSION = "0.2.0"
_PACKAGE = Path(__file__).parents[1]
HOME = _PACKAGE if (_PACKAGE / "trainers").exists() else _PACKAGE.parent
CONFIGS = HOME / "configs"
