"""A frozen CLIP or SigLIP whose towers take edits. It knows no method's name.

Shape legend, used throughout the project:

    B images    C classes    M prompt pairs    J prompt depth    n prompt length
    L tokens    D tower width    H heads    E embedding size
"""
