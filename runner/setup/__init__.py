"""The one place where settings become objects: `resolve`, and then `build_experiment`.

The layers below this one take plain arguments.
"""
