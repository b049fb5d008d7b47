"""A Griffe extension that shows the "Formula:", "Reads:" and "Cost:" of a measurement's docstring as a list."""

import re

import griffe


class Fields(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"^(Formula|Reads|Cost):", r"- **\1:**", obj.docstring.value, flags=re.M)
