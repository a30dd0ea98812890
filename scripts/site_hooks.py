"""mkdocs hooks, which make pages of the tutorials and of the public names."""

import json
from pathlib import Path
from typing import Any

import nbformat
from mkdocs.structure.files import File, Files

import mwi

TUTORIALS = Path(__file__).parents[1] / "tutorials"
RESULTS = {
    "models.agent.Agent": "play act value",
    "explorer.widget.Explorer": "code set plot",
    "dialogue.conversation.Conversation": "say",
    "dialogue.turns.Turn": "df frame agrees",
}


def on_files(files: Files, config: Any) -> Files:
    for path in sorted(TUTORIALS.glob("*.ipynb")):
        files.append(File.generated(config, f"tutorials/{path.stem}.md", content=_tutorial(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "api.md":
        markdown += "".join(f"\n::: {getattr(mwi, x).__module__}.{x}\n" for x in mwi.__all__)
        markdown += "\n## Other things that they return\n"
        for name, members in RESULTS.items():
            options = f"heading_level: 3, merge_init_into_class: false, members: {members.split()}"
            markdown += f"\n::: mwi.{name}\n    options: {{{options}, inherited_members: true}}\n"
    for path in TUTORIALS.glob("*.ipynb"):  # in the repository, links go to the notebooks
        markdown = markdown.replace(f"](../tutorials/{path.name})", f"](tutorials/{path.stem}.md)")
    return markdown


def on_post_build(config: Any) -> None:
    """A page opened from a folder may not start a worker from a file, but may from a blob."""
    site = Path(config.site_dir)
    (worker,) = site.glob("assets/javascripts/workers/search.*.js")
    blob = f"URL.createObjectURL(new Blob([{json.dumps(worker.read_text('utf-8'))}]))"
    shim = f"window.Worker = class extends Worker {{ constructor() {{ super({blob}); }} }};"
    (site / config.extra["polyfills"][0]).write_text(shim, "utf-8")


def _tutorial(path: Path) -> str:
    parts = []
    for cell in nbformat.read(path, 4).cells:
        parts.append(f"```python\n{cell.source}\n```" if cell.cell_type == "code" else cell.source)
        for output in cell.get("outputs", ()):
            data = output.get("data", {"text/plain": output.get("text")})
            if "image/png" in data:
                parts.append(f"![](data:image/png;base64,{data['image/png'].strip()})")
            else:
                parts.append(f"```text\n{data['text/plain'].rstrip()}\n```")
    return "\n\n".join(parts)
