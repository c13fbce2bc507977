"""What MkDocs needs beyond `docs`: the README, the changelog, the examples, and some docstrings."""

from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> Files:
    """Add the files that lie outside `docs`."""
    for source, page in ("README.md", "index.md"), ("CHANGELOG.md", "changelog.md"):
        text = (ROOT / source).read_text().replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for example in ROOT.glob("examples/*.py"):
        files.append(File.generated(config, f"examples/{example.name}", abs_src_path=str(example)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point the links that work in the repository at the site's own copies."""
    return markdown.replace("](../examples/", "](examples/")


class GeneratedDocstrings(griffe.Extension):
    """The settings' docstrings are completed when they are imported, so read them from there."""

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        """Replace the docstring of a class that `documented` decorates."""
        if any(each.callable_path.endswith(".documented") for each in cls.decorators):
            cls.docstring.value = griffe.dynamic_import(cls.path).__doc__
