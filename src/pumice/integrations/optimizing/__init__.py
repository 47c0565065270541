"""`pumice.optimize` and `pumice.report`: a module or a whole pipeline on the device, with the user's code unchanged.

`entries` stand in for the methods of modules. Each has a `parts.Part`, which takes a call apart (`forms`), looks at the
module (`survey`), and has `programs` choose or compile one of its `versions`, or else runs the module's own Python.
"""
