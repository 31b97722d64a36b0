"""Adjusts what mkdocstrings reads from the source for the reference pages."""

import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    """Markdown would otherwise read the prompts of a docstring's example as nested quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


class FoldPrivateBases(griffe.Extension):
    """A public class shows the members of its private bases, which have no entry of their own."""

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        exported = [pkg[str(name)] for name in pkg.exports or ()]
        public = [found.final_target for found in exported if found.is_class]
        for cls in public:
            covered = {ancestor for base in cls.mro() if base in public for ancestor in (base, *base.mro())}
            for name, member in cls.inherited_members.items():
                if member.final_target.parent not in covered:
                    cls.members[name] = griffe.Alias(name, member.final_target, parent=cls)
                    cls.members[name].public = not name.startswith("_")
